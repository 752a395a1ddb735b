"""Training that can be interrupted."""

import time
import zipfile
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from benchmarks.console import progress_bar
from benchmarks.runs.meter import Meter
from benchmarks.runs.watchers import Watchers
from benchmarks.scoring.metrics import headline_of
from datamodules.errors import UserError
from datamodules.files.cache import atomic
from datamodules.module import ShopDataModule
from lit_modules import distributed
from lit_modules.learner import Learner
from lit_modules.trainable import Trainable
from lit_modules.trainer import trainer_for

SAVE_SHARE = 0.01
"""The share of training time that goes to saving progress."""
MAX_EPOCH_LINES = 10


def fit(system: Trainable, data: ShopDataModule, state: Path, watchers: Watchers) -> dict[str, Any]:
    """Trains, going on from `state` if it exists. Gives the card's entries for cost and history."""
    options: dict[str, Any] = {
        "logger": list(watchers.loggers) or False,
        "limit_val_batches": None if _validated(system) else 0,
    }
    if not isinstance(system, Learner):
        with Meter() as meter, trainer_for(system.settings, *watchers.callbacks, max_epochs=1, **options) as trainer:
            trainer.fit(system, datamodule=data)
        score = _score(system, system.history[-1]) if _validated(system) else None
        cost = {"fit_seconds": meter.seconds, "peak_memory_mb": meter.peak_memory_mb}
        return {**cost, "history": system.history, "validation_score": score}
    with Meter() as meter, progress_bar() as bar:
        with distributed.rank_zero_first():
            system.create_weights()
        data.use_training_rows(system.train_rows)
        progress = _Progress(system, state, data.steps_per_epoch, meter, bar)
        with (
            data.resumed_at(progress.first_step),
            trainer_for(
                system.settings,
                *watchers.callbacks,
                progress,
                together=True,
                max_epochs=system.settings.epochs - progress.first_step // data.steps_per_epoch,
                reload_dataloaders_every_n_epochs=1,
                **options,
            ) as trainer,
        ):
            trainer.fit(system, datamodule=data)
        if not progress.complete:
            raise UserError(
                "A callback stopped the training, so its weights are not those that the settings name. "
                "Use the setting `patience`, or train in a Trainer of your own with benchmarks.load."
            )
        trainer.strategy.optimizers = []  # Their state is as large as twice the trained weights.
        trainer.strategy.lr_scheduler_configs = []
        progress.take_weights(progress.best.get("weights", {}))
        return {**progress.cost(), "history": system.history, "validation_score": progress.best.get("score", [None])[0]}


def _validated(system: Trainable) -> list[str]:
    return [name for name, task in system.tasks.items() if len(task.validation)]


def _score(system: Trainable, row: dict[str, float]) -> float:
    """Gives the mean of the tasks' headline metrics, each with the sign that makes more of it better."""
    headlines = {name: headline_of(system.tasks[name].settings) for name in _validated(system)}
    return mean(sign * row[f"validation/{name}/{metric}"] for name, (metric, sign) in headlines.items())


def _read_state(path: Path) -> dict[str, Any]:
    """Training starts over if the file is damaged. torch.load alone would not look at its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {} if archive.testzip() else torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        return {}


class _Progress(Callback):
    """Shows and saves progress, and keeps the best epoch.

    ModelCheckpoint would not do: it cannot see damage or save by a share of the time, and its file fits only the
    number of processes that wrote it.
    """

    def __init__(self, system: Learner, path: Path, steps_per_epoch: int, meter: Meter, bar: Any) -> None:
        self.system = system
        self.path = path
        self.steps_per_epoch = steps_per_epoch
        self.meter = meter
        self.bar = bar
        self.next_save = 0.0
        self.complete = False
        self.saved = distributed.broadcast(lambda: _read_state(path))
        self.first_step = self.saved.get("steps_done", 0)
        self.best: dict[str, Any] = self.saved.pop("best", {})
        """The `score`, `epoch` and `weights` to keep. Without weights, the last are kept."""
        steps = system.settings.epochs * steps_per_epoch
        if self.saved:
            self.take_weights(self.saved.pop("weights"))
            bar.console.print(f"Going on from step {self.first_step} of {steps}")
        self.row = bar.add_task("Training", total=steps, completed=self.first_step)

    def take_weights(self, weights: dict[str, torch.Tensor]) -> None:
        for name, weight in self.system.trainable().items() if weights else ():
            weight.data.copy_(weights[name])

    def _judge(self, epoch: int, row: dict[str, float]) -> None:
        """Judges by the headline metric, and among equals by the loss."""
        score = [_score(self.system, row), -row["validation/loss"]]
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

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.system.on_load_checkpoint(self.saved)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.saved:
            trainer.optimizers[0].load_state_dict(self.saved.pop("optimizer"))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        loss = self.system.history[-1]["train/loss"]
        self.bar.update(self.row, advance=1, description=f"Training, loss {loss:.3f}")
        if self.system.steps_done % self.steps_per_epoch:  # An epoch's last step is saved after validation.
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        settings = self.system.settings
        epoch, steps_into_next = divmod(self.system.steps_done, self.steps_per_epoch)
        if steps_into_next:
            return
        losses = [row["train/loss"] for row in self.system.history if "train/loss" in row][-self.steps_per_epoch :]
        line = f"Epoch {epoch} of {settings.epochs}: training loss {mean(losses):.3f}"
        if "validation/loss" in (last := self.system.history[-1]):
            self._judge(epoch, last)
            names = [f"{name}/{headline_of(self.system.tasks[name].settings)[0]}" for name in _validated(self.system)]
            line += "; validation " + ", ".join(f"{name} {last[f'validation/{name}']:.3f}" for name in ("loss", *names))
        self.complete = epoch == settings.epochs or epoch - self.best.get("epoch", epoch) == settings.patience
        trainer.should_stop |= self.complete
        if self.complete and settings.keeps_best:
            line += f". Keeping epoch {self.best['epoch']}, which scored {abs(self.best['score'][0]):.3f}"
        if self.complete or settings.epochs <= MAX_EPOCH_LINES:
            self.bar.console.print(line, soft_wrap=True)
        if not self.complete:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if distributed.rank() or (start := time.monotonic()) < self.next_save:
            return
        state = {
            "weights": {name: weight.detach() for name, weight in self.system.trainable().items()},
            "optimizer": trainer.optimizers[0].state_dict(),
            "steps_done": self.system.steps_done,
            "best": self.best,
            **self.cost(),
        }
        self.system.on_save_checkpoint(state)
        with atomic(self.path) as draft, draft.open("wb") as file:
            torch.save(state, file)
        self.next_save = start + (time.monotonic() - start) / SAVE_SHARE
