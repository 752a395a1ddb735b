"""Prediction in fixed chunks, each saved as it is done. Each process has a replica, and takes whole chunks."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from benchmarks.console import progress_bar
from benchmarks.runs.meter import Meter
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_checked
from datamodules.module import ShopDataModule, Step
from lit_modules import world
from lit_modules.system import Sample, System
from lit_modules.trainer import trainer_for


class Predictions(Callback):
    """One system's answers to one task's test set."""

    def __init__(self, system: System, data: ShopDataModule, task: str, progress: Path) -> None:
        self.system, self.data, self.task = system, data, task
        self.folder = progress / task / system.name
        self.chunks = data.chunks(task, "test")
        self.cost = {"predict_seconds": 0.0, "peak_memory_mb": 0.0}
        """Known once `samples` has been read. The seconds are summed over the devices."""

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.json"

    def make(self) -> None:
        missing = world.from_first(lambda: [own for own in self.chunks if not read_checked(self._path(own.number))])
        if mine := world.own(missing):
            with Meter() as self._meter, progress_bar() as bar, trainer_for(self.system.settings, self) as trainer:
                row = bar.add_task(
                    f"Scoring {self.system.name} on {self.task}", total=sum(len(own.rows) for own in mine)
                )
                self.system.on_progress = lambda examples: bar.advance(row, examples)
                trainer.predict(self.system, self.data.loader(mine, "test"), return_predictions=False)
        if len(mine) * world.size() < len(missing):
            self._hand_in(None)  # The others have one more chunk, and wait for every process.

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_predict_batch_end(
        self, trainer: Trainer, module: LightningModule, samples: list[Sample], step: Step, *_: Any
    ) -> None:
        cost = {"seconds": time.perf_counter() - self._start, "peak_memory_mb": self._meter.peak_memory_mb}
        self._hand_in((step.number, {**cost, "samples": samples}))

    def _hand_in(self, chunk: tuple[int, dict[str, Any]] | None) -> None:
        for number, content in filter(None, world.gathered(chunk)):
            write_checked(self._path(number), content)

    def samples(self) -> Iterator[Sample]:
        for chunk in self.chunks:
            if not (saved := read_checked(self._path(chunk.number))):
                raise UserError(f"{self._path(chunk.number)} was damaged during the run. Run the command again.")
            self.cost["predict_seconds"] += saved["seconds"]
            self.cost["peak_memory_mb"] = max(self.cost["peak_memory_mb"], saved["peak_memory_mb"])
            yield from saved["samples"]
