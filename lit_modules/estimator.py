"""A system that is fitted in one go, such as a linear model or boosted trees."""

from datamodules.module import Step
from lit_modules.random_state import seeded
from lit_modules.trainable import Trainable


class Estimator(Trainable):
    """Its whole fit is a Trainer's first step. It reads `task.train`, and may choose on `task.validation`."""

    needs_model = False

    @property
    def chooses_on_validation(self) -> bool:
        return True

    def learn(self) -> None:
        raise NotImplementedError

    def configure_optimizers(self) -> None:
        self.automatic_optimization = False

    def on_fit_start(self) -> None:
        # Lightning would try validation first, when there is nothing to answer with.
        self.trainer.num_sanity_val_steps = 0

    def training_step(self, step: Step, index: int) -> None:
        with seeded(self.settings.seed):
            self.learn()
        self.trainer.should_stop = True
