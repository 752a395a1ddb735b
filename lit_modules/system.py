"""A system is a LightningModule that answers examples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from lightning import LightningModule
from torchmetrics import Metric

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.formats import FORMATS
from datamodules.module import Step
from datamodules.samples import Sample
from datamodules.settings import TaskSettings
from datamodules.task import Task
from lit_modules import distributed
from lit_modules.answer import Answer
from lit_modules.random_state import seeded
from lit_modules.settings import SystemSettings

Progress = Callable[[int, int], None]
"""Is told how many things are done, and of how many."""


class System(LightningModule):
    """Its life cycle is `check`, `describe_items`, `load`, and then any of a Trainer's loops, in any order."""

    Settings: ClassVar[type[SystemSettings]] = SystemSettings
    formats: ClassVar[tuple[str, ...]] = tuple(FORMATS)
    """The kinds of answer that it gives."""
    needs_model: ClassVar[bool] = True
    """Whether the setting `model` names weights to load."""
    learns: ClassVar[bool] = False
    learns_from: ClassVar[str] = "train"
    ranks_catalogue: ClassVar[bool] = False
    """Whether it answers a question about items that lists no candidates, as those of `candidates=all` do."""

    def __init__(self, name: str, settings: SystemSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__()
        self.name = name
        self.settings = settings
        self.tasks = tasks
        self.on_progress: Callable[[int], None] = lambda examples: None
        self.thresholds: dict[str, float | None] = {}
        """By task, the log-odds above which the positive label is given."""
        self._new_metric: Callable[[Task], Metric] | None = None
        self._metrics: dict[str, Metric] = {}
        for task in tasks.values():
            self.check_format(name, task.name, task.settings)

    @classmethod
    def check_format(cls, name: str, task: str, settings: TaskSettings) -> None:
        if settings.format.kind not in cls.formats:
            raise UserError(
                f"'{name}' gives answers of the kind {' or '.join(cls.formats)}, and {task} needs "
                f"{settings.format.kind}. Choose another method: `lightning tasks` lists them."
            )
        if settings.has_items and settings.candidates == "all" and not cls.ranks_catalogue:
            raise UserError(f"'{name}' cannot rank a whole catalogue. Set candidates to a number.")

    @classmethod
    def more_floors(cls, settings: SystemSettings, task: TaskSettings) -> list[str]:
        """Names the floors that stand beside it besides the task's own."""
        return []

    @classmethod
    def open_settings(cls, settings: Any, tasks: Mapping[str, Task]) -> dict[str, Any]:
        """Gives a value for each setting that it chooses by the data, where the user has left that open."""
        return {}

    @staticmethod
    def preview(task: Task, example: Example) -> str:
        return task.preview(example)

    def only_task(self) -> Task:
        if len(self.tasks) > 1:
            raise UserError(f"'{self.name}' learns one task at a time. Run it once for each task.")
        return next(iter(self.tasks.values()))

    def check(self) -> None:
        """Refuses what cannot work, such as a wrong field in the prompt, before any model loads."""
        for task in self.tasks.values():
            task.prompt(task.test.take([0])[0])

    def inputs(self) -> dict[str, Any]:
        """Gives a fingerprint of anything that its answers rest on besides its settings, model and examples."""
        return {}

    def plan(self) -> str:
        """Says what answering would cost, for --dry-run."""
        return ""

    def describe_items(
        self, task: Task, examples: Iterable[Example], progress: Progress | None = None, must_have_photos: bool = True
    ) -> float:
        """Runs the feature steps that these examples need. Gives the seconds that they took, now or earlier."""
        return 0.0

    def load(self, pretrained: Any) -> None:
        """Calls `prepare` under the run's seed, since a new head is drawn while a model loads."""
        with seeded(self.settings.seed):
            self.prepare(pretrained)

    def prepare(self, pretrained: Any) -> None:
        """Loads what is needed to answer. `pretrained` is None unless it `needs_model`."""

    def sizes(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """Gives the pack and batch sizes in use. Those of an `earlier` part of the run are taken on."""
        return {}

    def optimize_for_inference(self) -> None:
        """Makes answers faster, at the price that the system can no longer be trained or saved."""

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        """Gives an answer per example and decoding, the headline decoding first."""
        raise NotImplementedError

    def export(self, folder: Path) -> None:
        """Writes the model in a form that loads without this package."""
        raise NotImplementedError

    def loaders(self) -> set[str]:
        """Names the modules of `lit_modules.standalone` that load what `export` wrote, if any do."""
        return set()

    def usage(self) -> str:
        """Says in Markdown how to load what `export` wrote, where that is not plain transformers."""
        return ""

    def predict_step(self, step: Step, index: int = 0) -> list[Sample]:
        task = self.tasks[step.examples[0].task]
        answers = self.answer(task, step.examples)
        free = answers[: len(step.examples)]
        constrained = [_kept_if_valid(task, *pair) for pair in zip(free, answers[len(free) :], strict=False)]
        return [self._sample(task, answer) for answer in [*free, *constrained]]

    def _sample(self, task: Task, answer: Answer) -> Sample:
        if answer.valid and answer.scores:
            answer.prediction = task.format.decided(answer.prediction, answer.scores, self.thresholds.get(task.name))
        return answer.sample(self.name)

    def score_with(self, new_metric: Callable[[Task], Metric]) -> None:
        """`validate` and `test` then log each task's metrics, which `new_metric` makes."""
        self._new_metric = new_metric

    def is_own_step(self, index: int) -> bool:
        """Sharded weights need every process in every pass. Otherwise processes take chunks in turn."""
        return self.settings.strategy == "fsdp" or index % distributed.world_size() == distributed.rank()

    def validation_step(self, step: Step, index: int) -> None:
        task = self.tasks[step.examples[0].task]
        if not self._new_metric:
            return
        if task.name not in self._metrics:
            self._metrics[task.name] = self._new_metric(task)
        if self.is_own_step(index):
            answers = self.answer(task, step.examples)[: len(step.examples)]
            self._metrics[task.name].update([self._sample(task, answer) for answer in answers])

    def test_step(self, step: Step, index: int) -> None:
        System.validation_step(self, step, index)

    def epoch_scores(self, prefix: str) -> dict[str, float]:
        """Gives the scores of the loop that is ending, and forgets its samples."""
        metrics = self._metrics
        self._metrics = {}
        return {
            f"{prefix}/{task}/{name}": float(value)
            for task, metric in metrics.items()
            for name, value in metric.compute().items()
        }

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.epoch_scores("validation"))

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.epoch_scores("test"))


def _kept_if_valid(task: Task, free: Answer, constrained: Answer) -> Answer:
    """Constraints mend only an invalid answer, so their score is that of what `predict` gives."""
    if not free.valid:
        return constrained
    prediction = task.format.completed(free.prediction, constrained.prediction)
    prediction = task.format.restricted(free.example.fields, prediction)
    if prediction == constrained.prediction:
        return constrained
    return replace(constrained, prediction=prediction, output=free.output)
