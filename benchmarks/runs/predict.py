"""Prediction in fixed chunks, each saved as it is done."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from benchmarks.console import progress_bar
from benchmarks.runs.meter import Meter
from datamodules.files.cache import write_text
from datamodules.module import ShopDataModule, Step
from lit_modules.system import Sample, System
from lit_modules.trainer import trainer_for


class Predictions(Callback):
    """One system's answers to one task's test set."""

    def __init__(self, system: System, data: ShopDataModule, task: str, progress: Path) -> None:
        self.system, self.data, self.task = system, data, task
        self.folder = progress / task / system.name
        self.chunks = data.chunks(task, "test")
        self.cost = {"predict_seconds": 0.0, "peak_memory_mb": 0.0}
        """Known once `samples` has been read."""

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.json"

    def make(self) -> None:
        missing = [chunk for chunk in self.chunks if not self._path(chunk.number).exists()]
        if not missing:
            return
        total = len(self.data.tasks[self.task].test)
        done = total - sum(len(chunk.rows) for chunk in missing)
        with (
            Meter() as self._meter,
            progress_bar() as bar,
            trainer_for(self.system.settings, self) as trainer,
        ):
            row = bar.add_task(f"Scoring {self.system.name} on {self.task}", total=total, completed=done)
            self.system.on_progress = lambda examples: bar.advance(row, examples)
            trainer.predict(self.system, self.data.loader(missing, "test"), return_predictions=False)

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_predict_batch_end(
        self, trainer: Trainer, module: LightningModule, samples: list[Sample], step: Step, *_: Any
    ) -> None:
        cost = {"seconds": time.perf_counter() - self._start, "peak_memory_mb": self._meter.peak_memory_mb}
        write_text(self._path(step.number), json.dumps({**cost, "samples": samples}))

    def samples(self) -> Iterator[Sample]:
        for chunk in self.chunks:
            saved = json.loads(self._path(chunk.number).read_bytes())
            self.cost["predict_seconds"] += saved["seconds"]
            self.cost["peak_memory_mb"] = max(self.cost["peak_memory_mb"], saved["peak_memory_mb"])
            yield from saved["samples"]
