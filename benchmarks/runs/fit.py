"""Training that can be interrupted, and that happens once per checkpoint."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from lightning import Callback, LightningModule, Trainer

from benchmarks.console import note, progress_bar
from benchmarks.runs.meter import Meter
from benchmarks.runs.trainer import trainer_for
from benchmarks.scoring.metrics import Measure
from benchmarks.scoring.validation import TaskMetric
from datamodules.errors import UserError
from datamodules.files.cache import atomic, cache_folder
from datamodules.hashing import digest
from datamodules.module import ShopDataModule
from lit_modules.adapters.card import FILE, PROMPT_KEYS, Base, Card, read_card
from lit_modules.learner import Learner
from lit_modules.pretrained import Pretrained
from lit_modules.settings import TRAINING_KEYS, SystemSettings

SAVE_SHARE = 0.01
"""The share of training time that goes to saving progress."""


def planned_card(settings: SystemSettings, data: ShopDataModule, base: Pretrained) -> Card:
    return Card(
        method=settings.method,
        base=Base(model=base.name, revision=base.revision),
        prompts={name: task.settings.model_dump(include=PROMPT_KEYS) for name, task in data.tasks.items()},
        examples={name: task.summary()["train"] for name, task in data.tasks.items()},
        training=settings.model_dump(include=TRAINING_KEYS),
    )


def resume_file(card: Card) -> Path:
    return Path(f"{card.folder()}.resume")


def train_once(system: Learner, data: ShopDataModule, card: Card) -> Card:
    """Leave `system` with the weights of the card's checkpoint, training them only if nobody has."""
    folder = card.folder()
    with FileLock(cache_folder("locks") / digest(str(folder))):
        if (folder / FILE).exists():
            note(f"Using the checkpoint {folder}")
            system.restore(folder)
            return read_card(folder)
        if folder.exists():
            raise UserError(f"{folder} has lost its {FILE}. Delete the folder to train again.")
        state = resume_file(card)
        card = card.model_copy(update=fit(system, data, state))
        with atomic(folder) as draft:
            system.save(draft)
            card.write(draft)
        state.unlink(missing_ok=True)
    return card


def fit(system: Learner, data: ShopDataModule, state: Path) -> dict[str, Any]:
    """Train, going on from `state` if it exists. Returns the card's entries for cost and history."""
    torch.manual_seed(system.settings.seed)
    system.start_learning()
    system.steps = system.settings.epochs * data.steps_per_epoch
    validated = {name: task for name, task in data.tasks.items() if len(task.validation)}
    system.validation_metrics = {name: TaskMetric(Measure(task.settings)) for name, task in validated.items()}
    with Meter() as meter, progress_bar() as bar:
        keeper = _Keeper(system, state, data.steps_per_epoch, meter, bar)
        data.first_step = system.steps_done
        with trainer_for(
            system.settings,
            keeper,
            max_epochs=system.settings.epochs - system.steps_done // data.steps_per_epoch,
            reload_dataloaders_every_n_epochs=1,
            limit_val_batches=None if validated else 0,
        ) as trainer:
            trainer.fit(system, datamodule=data)
        trainer.strategy.optimizers = []  # Their state is as large as twice the trained weights.
        return {**keeper.cost(), "history": system.history}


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
        self.saved = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
        if self.saved:
            system.steps_done, system.history = self.saved["steps_done"], self.saved["history"]
            for name, weight in system.trainable().items():
                weight.data.copy_(self.saved["weights"].pop(name))
            bar.console.print(f"Going on from step {system.steps_done} of {system.steps}")
        self.row = bar.add_task("Training", total=system.steps, completed=system.steps_done)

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
        if not math.isfinite(loss):
            raise UserError(f"The loss is {loss} at step {self.system.steps_done}. Lower learning_rate.")
        self.bar.update(self.row, advance=1, description=f"Training, loss {loss:.3f}")
        if self.system.steps_done % self.steps_per_epoch:  # An epoch's last step is saved after validation.
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        epoch, last = self.system.steps_done // self.steps_per_epoch, self.system.history[-1]
        losses = [row["train/loss"] for row in self.system.history if "train/loss" in row][-self.steps_per_epoch :]
        line = f"Epoch {epoch} of {self.system.settings.epochs}: training loss {sum(losses) / len(losses):.3f}"
        scores = [
            f"{name.split('/', 1)[1]} {value:.3f}" for name, value in last.items() if name.startswith("validation/")
        ]
        self.bar.console.print(f"{line}; validation {', '.join(scores)}" if scores else line, soft_wrap=True)
        if self.system.steps_done < self.system.steps:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if (start := time.monotonic()) < self.next_save:
            return
        state = {
            "weights": {name: weight.detach() for name, weight in self.system.trainable().items()},
            "optimizer": trainer.optimizers[0].state_dict(),
            "steps_done": self.system.steps_done,
            "history": self.system.history,
            **self.cost(),
        }
        with atomic(self.path) as draft, draft.open("wb") as file:
            torch.save(state, file)
        self.next_save = start + (time.monotonic() - start) / SAVE_SHARE
