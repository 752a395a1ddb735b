"""The LightningDataModule of one task or a mix of tasks."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from lightning import LightningDataModule
from torch.utils.data import DataLoader

from datamodules import splits
from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.settings import TaskSettings
from datamodules.sources.questions import WHOLE
from datamodules.task import Task

CHUNK_ROWS = 512


class Batch(NamedTuple):
    number: int
    """The optimiser step, or the chunk's place in its split."""
    rows: list[tuple[str, int]]
    """Task names and row numbers."""


class Step:
    """Examples with their batch's number. Lightning leaves an object of this kind as it is."""

    def __init__(self, number: int, examples: list[Example]) -> None:
        self.number, self.examples = number, examples


class ShopDataModule(LightningDataModule):
    """Training batches are a function of seed and step. Prediction batches are fixed chunks of whole groups."""

    def __init__(
        self,
        settings: Mapping[str, TaskSettings],
        *,
        learns: bool = True,
        batch_size: int = 8,
        seed: int = 0,
        split_seed: int = 0,
        keep_out: Mapping[str, TaskSettings] | None = None,
        learn_from: str = "train",
        must_train: bool = True,
    ) -> None:
        """Unless it `must_train`, data with too few training rows is loaded all the same."""
        super().__init__()
        self.must_train = must_train
        self.settings, self.keep_out = settings, keep_out or {}
        self.learns, self.learn_from = learns, learn_from
        self.batch_size, self.seed, self.split_seed = batch_size, seed, split_seed
        self.tasks: dict[str, Task] = {}
        self.first_step = 0
        """Where training goes on after an interruption."""
        self.train_rows: int | None = None

    def setup(self, stage: str | None = None) -> None:
        if self.tasks:
            return
        every = {
            name: Task(name, settings, self.split_seed, self.seed).read_index()
            for name, settings in {**self.keep_out, **self.settings}.items()
        }
        tasks = {name: every[name] for name in self.settings}
        for task in tasks.values():
            for other in every.values():
                if other is not task:
                    task.keep_out(other)
        self._scratch = TemporaryDirectory(prefix="aislebench-", ignore_cleanup_errors=True)
        share = min(self._wanted(task) for task in tasks.values())
        scratch = Path(self._scratch.name)
        for task in tasks.values():
            pool = task.pools[self.learn_from]
            if self.learn_from == WHOLE:
                task.learn_from = WHOLE
            if self.learns:
                validation_size = 0 if self.learn_from == "validation" else task.settings.validation_size
                task.load(splits.sample(pool, share, self.seed, task.settings.prefer_support), validation_size, scratch)
            else:
                task.load(splits.varied(pool, task.settings.shots, self.seed), 0, scratch)
        self.tasks = tasks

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

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(self.train_rows or len(task.train) for task in self.tasks.values()) / self.batch_size)

    def training_batches(self, epoch: int) -> list[Batch]:
        rows = [
            (name, row) for name in sorted(self.tasks) for row in range(self.train_rows or len(self.tasks[name].train))
        ]
        random.Random(f"{self.seed}/{epoch}").shuffle(rows)
        return [
            Batch(epoch * self.steps_per_epoch + step, rows[start : start + self.batch_size])
            for step, start in enumerate(range(0, len(rows), self.batch_size))
        ]

    def chunks(self, name: str, split: str) -> list[Batch]:
        groups = getattr(self.tasks[name], split).column("group")
        return [Batch(number, [(name, row) for row in rows]) for number, rows in enumerate(_chunked(groups))]

    def loader(self, batches: Sequence[Batch], split: str) -> DataLoader:
        def read(batch: Batch) -> Step:
            examples = []
            for name, rows in groupby(sorted(batch.rows), key=lambda pair: pair[0]):
                examples += getattr(self.tasks[name], split).take([row for _, row in rows])
            return Step(batch.number, examples)

        collate: Callable = read
        return DataLoader(batches, batch_size=None, collate_fn=collate)  # type: ignore[arg-type]

    def train_dataloader(self) -> DataLoader:
        epoch = self.first_step // self.steps_per_epoch + (self.trainer.current_epoch if self.trainer else 0)
        batches = [batch for batch in self.training_batches(epoch) if batch.number >= self.first_step]
        return self.loader(batches, "train")

    def val_dataloader(self) -> DataLoader:
        return self.loader([chunk for name in self.tasks for chunk in self.chunks(name, "validation")], "validation")

    def predict_dataloader(self) -> DataLoader:
        return self.loader([chunk for name in self.tasks for chunk in self.chunks(name, "test")], "test")


def _chunked(groups: Sequence[str]) -> Iterator[range]:
    """Chunks of about equal size, since a small last chunk would generate with a nearly empty batch."""
    size = math.ceil(len(groups) / max(1, round(len(groups) / CHUNK_ROWS)))
    start = 0
    for end in range(1, len(groups) + 1):
        if end == len(groups) or (end - start >= size and groups[end] != groups[end - 1]):
            yield range(start, end)
            start = end
