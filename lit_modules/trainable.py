"""What every system with a checkpoint shares: its stages, its weights' life cycle and its history."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datamodules.module import ShopDataModule
from datamodules.section import Use
from datamodules.task import Task
from lit_modules.random_state import seeded
from lit_modules.settings import SystemSettings
from lit_modules.system import System


class Trainable(System):
    """Its weights come from `load_weights`, or else from `start_learning` when a Trainer first needs them."""

    learns = True

    def __init__(self, name: str, settings: SystemSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__(name, settings, tasks)
        self.history: list[dict[str, float]] = []
        self.train_rows: int | None = None
        """If set, this stage learns from only the first so many training examples."""
        self.has_weights = False
        self._first_step = 0

    @property
    def chooses_on_validation(self) -> bool:
        """Whether its weights depend on the validation examples."""
        return False

    def stage_hyperparameters(self) -> list[dict[str, Any]]:
        """Gives, for each stage, what determines its weights besides the base, the examples and the prompt."""
        conditions = self.settings.conditions(task.settings for task in self.tasks.values())
        return [self.settings.values_for(Use.WEIGHTS, conditions)]

    def set_stage(self, number: int) -> None:
        """Gets ready to train that stage, on top of the weights of the stage before."""
        self.has_weights = False

    def features(self) -> list[str]:
        """Names the item vectors that the weights rely on."""
        return []

    def start_learning(self) -> None:
        """Creates the weights to be trained, if `prepare` did not."""

    def save(self, folder: Path) -> None:
        raise NotImplementedError

    def restore(self, folder: Path) -> None:
        """Takes on the weights that `save` wrote."""
        raise NotImplementedError

    def create_weights(self) -> None:
        if self.settings.trains and not self.has_weights:
            with seeded(self.settings.seed):
                self.start_learning()
            self.has_weights = True

    def load_weights(self, folder: Path) -> None:
        with seeded(self.settings.seed):
            self.restore(folder)
        self.has_weights = True

    def setup(self, stage: str) -> None:
        self.create_weights()
        if stage != "fit":
            return
        self.history = []
        self._first_step = 0
        if isinstance(data := getattr(self.trainer, "datamodule", None), ShopDataModule):
            data.use_training_rows(self.train_rows)
            self._first_step = data.first_step

    @property
    def steps_done(self) -> int:
        return self._first_step + self.global_step

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint.get("history", [])

    def on_validation_epoch_end(self) -> None:
        scores = self.epoch_scores("validation")
        if not self.trainer.sanity_checking:
            self.record(scores)

    def record(self, values: dict[str, float]) -> None:
        """Logs the values, and keeps them for the checkpoint's card."""
        self.log_dict(values, batch_size=1)
        if self.trainer.state.fn == "fit":
            self.history.append({"step": self.steps_done, **values})
            if self._first_step:  # The Trainer of a resumed run counts from 0.
                self.log("step", float(self.steps_done - 1), batch_size=1)
