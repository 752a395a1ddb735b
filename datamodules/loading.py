"""Reading the tasks of a run, and choosing their rows. It needs no torch, so `lightning data` starts quickly."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

from datamodules import neighbours, splits
from datamodules.errors import UserError
from datamodules.settings import TaskSettings
from datamodules.sources.questions import WHOLE
from datamodules.task import Task


@dataclass(frozen=True)
class TaskLoader:
    settings: Mapping[str, TaskSettings]
    keep_out: Mapping[str, TaskSettings] = field(default_factory=dict)
    learns: bool = True
    seed: int = 0
    split_seed: int = 0
    learn_from: str = "train"
    must_train: bool = True
    """Whether too few training rows are an error."""

    def load(self) -> dict[str, Task]:
        every = {
            name: Task(name, settings, self.split_seed, self.seed).read_index()
            for name, settings in {**self.keep_out, **self.settings}.items()
        }
        tasks = {name: every[name] for name in self.settings}
        for task in tasks.values():
            for other in every.values():
                if other is not task:
                    task.keep_out(other)
        scratch = TemporaryDirectory(prefix="aislebench-", ignore_cleanup_errors=True)
        share = min(self._wanted(task) for task in tasks.values())
        for task in tasks.values():
            pool = task.pools[self.learn_from]
            if self.learn_from == WHOLE:
                task.learn_from = WHOLE
            if self.learns:
                validation_size = 0 if self.learn_from == "validation" else task.settings.validation_size
                task.load(splits.sample(pool, share, self.seed, task.settings.prefer_support), validation_size, scratch)
            else:
                if task.settings.shows_nearest:
                    shots = splits.sample(pool, neighbours.POOL_ROWS, self.seed)
                else:
                    shots = splits.varied(pool, task.settings.shots, self.seed)
                task.load(shots, task.settings.validation_size if task.settings.format.positive else 0, scratch)
        return tasks

    def _wanted(self, task: Task) -> int:
        available = len(task.pools.get(self.learn_from, ()))
        size = "all" if self.learn_from == WHOLE else task.settings.train_size
        needed = 1 if self.learns else task.settings.shots
        if available < needed and self.must_train:
            raise UserError(
                f"{task.source.path} has {available} {self.learn_from} rows for {task.name}, "
                f"and this method needs at least {needed}. Add some, or use --method zero-shot."
            )
        return available if size == "all" else min(size, available)
