"""The LightningDataModule of one task or a mix of tasks."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Sampler

from datamodules.examples import Example
from datamodules.loading import TaskLoader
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
        self.number = number
        self.examples = examples


class ShopDataModule(LightningDataModule):
    """Training batches are a function of seed and step. Prediction batches are fixed chunks of whole groups."""

    def __init__(self, task_loader: TaskLoader, batch_size: int | None = 8) -> None:
        """Without a `batch_size`, an epoch is one step."""
        super().__init__()
        self.task_loader = task_loader
        self.batch_size = batch_size
        self.seed = task_loader.seed
        self.tasks: dict[str, Task] = {}
        self.first_step = 0
        """The step at which training goes on."""
        self._train_rows: int | None = None

    def use_training_rows(self, count: int | None) -> None:
        """Limits training to the first `count` examples of each task, or lifts the limit."""
        self._train_rows = count

    @contextmanager
    def resumed_at(self, step: int) -> Iterator[None]:
        """Within this, a new Trainer takes up the epochs and the schedule where an interrupted one left them."""
        self.first_step = step
        try:
            yield
        finally:
            self.first_step = 0

    def setup(self, stage: str | None = None) -> None:
        self.tasks = self.tasks or self.task_loader.load()

    @property
    def steps_per_epoch(self) -> int:
        rows = sum(self._train_rows or len(task.train) for task in self.tasks.values())
        return math.ceil(rows / (self.batch_size or rows))

    def training_batches(self, epoch: int) -> list[Batch]:
        if not self.batch_size:
            return [Batch(epoch, [])]  # Such a system reads its tasks itself.
        sizes = {name: self._train_rows or len(self.tasks[name].train) for name in sorted(self.tasks)}
        rows = [(name, row) for name, size in sizes.items() for row in range(size)]
        random.Random(f"{self.seed}/{epoch}").shuffle(rows)
        return [
            Batch(epoch * self.steps_per_epoch + step, rows[start : start + self.batch_size])
            for step, start in enumerate(range(0, len(rows), self.batch_size))
        ]

    def chunks(self, name: str, split: str) -> list[Batch]:
        groups = getattr(self.tasks[name], split).column("group")
        return [Batch(number, [(name, row) for row in rows]) for number, rows in enumerate(_chunked(groups))]

    def loader(self, batches: "Sequence[Batch] | EpochSampler", split: str) -> DataLoader:
        # The loader's own generator keeps it from drawing on the caller's.
        return DataLoader(_Steps(self.tasks, split), sampler=batches, batch_size=None, generator=torch.Generator())

    def train_dataloader(self) -> DataLoader:
        return self.loader(EpochSampler(self), "train")

    def _chunk_loader(self, split: str) -> DataLoader:
        return self.loader([chunk for name in self.tasks for chunk in self.chunks(name, split)], split)

    def val_dataloader(self) -> DataLoader:
        return self._chunk_loader("validation")

    def test_dataloader(self) -> DataLoader:
        return self._chunk_loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self._chunk_loader("test")


class _Steps(Dataset):
    def __init__(self, tasks: Mapping[str, Task], split: str) -> None:
        self.tasks = tasks
        self.split = split

    def __getitem__(self, batch: Batch) -> Step:
        examples = []
        for name, rows in groupby(sorted(batch.rows), key=lambda pair: pair[0]):
            examples += getattr(self.tasks[name], self.split).take([row for _, row in rows])
        return Step(batch.number, examples)


class EpochSampler(Sampler[Batch]):
    """Gives each epoch its own order, and leaves out the batches that an interrupted epoch has had."""

    def __init__(self, data: ShopDataModule) -> None:
        self.data = data
        self.epoch = data.trainer.current_epoch if data.trainer else 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _skipped(self) -> int:
        return self.data.first_step % self.data.steps_per_epoch if self.epoch == 0 else 0

    def __len__(self) -> int:
        return self.data.steps_per_epoch - self._skipped()

    def __iter__(self) -> Iterator[Batch]:
        # Lightning restores its count of an epoch's batches from `ckpt_path`, but starts the loader afresh.
        trainer = self.data.trainer
        done = trainer.fit_loop.epoch_loop.batch_progress.current.completed if trainer and trainer.training else 0
        epoch = self.data.first_step // self.data.steps_per_epoch + self.epoch
        yield from self.data.training_batches(epoch)[self._skipped() + done :]


def _chunked(groups: Sequence[str]) -> Iterator[range]:
    """Chunks of about equal size, since a small last chunk would generate with a nearly empty batch."""
    size = math.ceil(len(groups) / max(1, round(len(groups) / CHUNK_ROWS)))
    start = 0
    for end in range(1, len(groups) + 1):
        if end == len(groups) or (end - start >= size and groups[end] != groups[end - 1]):
            yield range(start, end)
            start = end
