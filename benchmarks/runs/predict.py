"""Prediction in fixed chunks, each saved as it is done. Each process has a replica, and takes whole chunks."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from benchmarks.console import progress_bar
from benchmarks.runs.meter import Meter
from benchmarks.runs.watchers import Watchers
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_checked
from datamodules.module import ShopDataModule, Step
from datamodules.samples import Sample
from lit_modules import distributed
from lit_modules.baselines.floors import Floor
from lit_modules.system import System
from lit_modules.trainer import trainer_for


class Predictions(BasePredictionWriter):
    """Holds one system's answers to one task's test set."""

    def __init__(self, system: System, data: ShopDataModule, task: str, progress: Path) -> None:
        super().__init__("batch")
        self.system = system
        self.data = data
        self.task = task
        self.is_floor = isinstance(system, Floor)
        self.folder = progress / task / system.name
        self.chunks = data.chunks(task, "test")
        self.cost = {"predict_seconds": 0.0, "peak_memory_mb": 0.0}
        """It is known once `samples` has been read. The seconds are summed over the devices."""

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.json"

    def make(self, watchers: Watchers) -> None:
        missing = distributed.broadcast(lambda: [c for c in self.chunks if not read_checked(self._path(c.number))])
        if shard := distributed.shard(missing):
            with (
                Meter() as self._meter,
                progress_bar() as bar,
                trainer_for(self.system.settings, self, *watchers.callbacks) as trainer,
            ):
                rows = sum(len(chunk.rows) for chunk in shard)
                row = bar.add_task(f"Scoring {self.system.name} on {self.task}", total=rows)
                self.system.on_progress = lambda examples: bar.advance(row, examples)
                trainer.predict(self.system, self.data.loader(shard, "test"), return_predictions=False)
        if len(shard) * distributed.world_size() < len(missing):
            self._hand_in(None)  # The others have one more chunk, and wait for every process.

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def write_on_batch_end(
        self, trainer: Trainer, module: LightningModule, samples: list[Sample], indices: Any, step: Step, *_: Any
    ) -> None:
        cost = {"seconds": time.perf_counter() - self._start, "peak_memory_mb": self._meter.peak_memory_mb}
        self._hand_in((step.number, {**cost, "samples": samples}))

    def _hand_in(self, chunk: tuple[int, dict[str, Any]] | None) -> None:
        for number, content in filter(None, distributed.gather(chunk)):
            write_checked(self._path(number), content)

    def samples(self) -> Iterator[Sample]:
        for chunk in self.chunks:
            if not (saved := read_checked(self._path(chunk.number))):
                raise UserError(f"{self._path(chunk.number)} was damaged during the run. Run the command again.")
            self.cost["predict_seconds"] += saved["seconds"]
            self.cost["peak_memory_mb"] = max(self.cost["peak_memory_mb"], saved["peak_memory_mb"])
            yield from saved["samples"]
