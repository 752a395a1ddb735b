"""Training that can be interrupted."""

import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from benchmarks.console import progress_bar
from benchmarks.runs.meter import Meter
from benchmarks.scoring.metrics import Measure, direction
from benchmarks.scoring.validation import TaskMetric
from datamodules.files.cache import atomic
from datamodules.module import ShopDataModule
from lit_modules import world
from lit_modules.estimator import Estimator
from lit_modules.learner import Learner
from lit_modules.trainer import trainer_for

SAVE_SHARE = 0.01
"""The share of training time that goes to saving progress."""
MOST_EPOCH_LINES = 10


def fit(system: Learner, data: ShopDataModule, state: Path) -> dict[str, Any]:
    """Train, going on from `state` if it exists. Returns the card's entries for cost and history."""
    data.train_rows = system.train_rows
    system.steps, system.steps_done, system.history = system.settings.epochs * data.steps_per_epoch, 0, []
    validated = {name: task for name, task in data.tasks.items() if len(task.validation)}
    system.validation_metrics = {name: TaskMetric(Measure(task.settings)) for name, task in validated.items()}
    if isinstance(system, Estimator):
        with (
            Meter() as meter,
            trainer_for(
                system.settings, Callback(), max_epochs=1, limit_train_batches=1, limit_val_batches=0
            ) as trainer,
        ):
            trainer.fit(system, datamodule=data)
        return {"fit_seconds": meter.seconds, "peak_memory_mb": meter.peak_memory_mb}
    with Meter() as meter, progress_bar() as bar:
        torch.manual_seed(system.settings.seed)
        with world.first_then_others():
            system.start_learning()
        keeper = _Keeper(system, state, data.steps_per_epoch, meter, bar)
        data.first_step = system.steps_done
        with trainer_for(
            system.settings,
            keeper,
            together=True,
            max_epochs=system.settings.epochs - system.steps_done // data.steps_per_epoch,
            reload_dataloaders_every_n_epochs=1,
            limit_val_batches=None if validated else 0,
        ) as trainer:
            trainer.fit(system, datamodule=data)
        trainer.strategy.optimizers = []  # Their state is as large as twice the trained weights.
        keeper.take_weights(keeper.best.get("weights", {}))
        return {**keeper.cost(), "history": system.history, "validation_score": keeper.best.get("score", [None])[0]}


def _read_state(path: Path) -> dict[str, Any]:
    """Training starts over if the file is damaged. torch.load alone would not look at its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {} if archive.testzip() else torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        return {}


class _Keeper(Callback):
    """Shows progress, and saves the trained weights and the optimiser's state, never the frozen base."""

    def __init__(self, system: Learner, path: Path, steps_per_epoch: int, meter: Meter, bar: Any) -> None:
        self.system, self.path, self.steps_per_epoch, self.meter, self.bar = (
            system,
            path,
            steps_per_epoch,
            meter,
            bar,
        )
        self.next_save = 0.0
        self.saved = world.from_first(lambda: _read_state(path))
        self.best: dict[str, Any] = self.saved.pop("best", {})
        """The `score`, `epoch` and `weights` to keep. Without weights, the last are kept."""
        if self.saved:
            system.steps_done, system.history = self.saved["steps_done"], self.saved["history"]
            self.take_weights(self.saved.pop("weights"))
            bar.console.print(f"Going on from step {system.steps_done} of {system.steps}")
        self.row = bar.add_task("Training", total=system.steps, completed=system.steps_done)

    def take_weights(self, weights: dict[str, torch.Tensor]) -> None:
        for name, weight in self.system.trainable().items() if weights else ():
            weight.data.copy_(weights[name])

    def _judge(self, epoch: int, row: dict[str, float]) -> None:
        """By the headline metric, and among equals by the loss."""
        metrics = {name: self.system.tasks[name].settings.metrics[0] for name in self.system.validation_metrics}
        headlines = [direction(metric) * row[f"validation/{name}/{metric}"] for name, metric in metrics.items()]
        score = [sum(headlines) / len(headlines), -row["validation/loss"]]
        if not self.system.settings.keeps_best:
            self.best = {"score": score, "epoch": epoch}
        elif not self.best or score > self.best["score"]:
            weights = {name: weight.detach().to("cpu", copy=True) for name, weight in self.system.trainable().items()}
            self.best = {"score": score, "epoch": epoch, "weights": weights}

    def cost(self) -> dict[str, float]:
        return {
            "fit_seconds": self.saved.get("fit_seconds", 0) + self.meter.seconds,
            "peak_memory_mb": max(self.saved.get("peak_memory_mb", 0), self.meter.peak_memory_mb),
        }

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.saved:
            trainer.optimizers[0].load_state_dict(self.saved.pop("optimizer"))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        loss = self.system.history[-1]["train/loss"]
        self.bar.update(self.row, advance=1, description=f"Training, loss {loss:.3f}")
        if self.system.steps_done % self.steps_per_epoch:  # An epoch's last step is saved after validation.
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        epoch, last = self.system.steps_done // self.steps_per_epoch, self.system.history[-1]
        losses = [row["train/loss"] for row in self.system.history if "train/loss" in row][-self.steps_per_epoch :]
        line = f"Epoch {epoch} of {self.system.settings.epochs}: training loss {sum(losses) / len(losses):.3f}"
        headlines = (f"{name}/{task.settings.metrics[0]}" for name, task in self.system.tasks.items())
        scores = [f"{name} {last[key]:.3f}" for name in ("loss", *headlines) if (key := f"validation/{name}") in last]
        settings = self.system.settings
        if scores:
            self._judge(epoch, last)
            line += f"; validation {', '.join(scores)}"
        trainer.should_stop = epoch == settings.epochs or epoch - self.best.get("epoch", epoch) == settings.patience
        if trainer.should_stop and settings.keeps_best:
            line += f". Keeping epoch {self.best['epoch']}, which scored {abs(self.best['score'][0]):.3f}"
        if trainer.should_stop or settings.epochs <= MOST_EPOCH_LINES:
            self.bar.console.print(line, soft_wrap=True)
        if not trainer.should_stop:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if world.rank() or (start := time.monotonic()) < self.next_save:
            return
        state = {
            "weights": {name: weight.detach() for name, weight in self.system.trainable().items()},
            "optimizer": trainer.optimizers[0].state_dict(),
            "steps_done": self.system.steps_done,
            "history": self.system.history,
            "best": self.best,
            **self.cost(),
        }
        with atomic(self.path) as draft, draft.open("wb") as file:
            torch.save(state, file)
        self.next_save = start + (time.monotonic() - start) / SAVE_SHARE
