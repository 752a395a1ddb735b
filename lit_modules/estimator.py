"""A learner that is fitted in one go, such as a linear model or boosted trees."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from datamodules.examples import Example
from datamodules.module import Step
from lit_modules.learner import Learner


class Estimator(Learner):
    """Its whole fit is a Trainer's first step. It reads `task.train`, and may choose on `task.validation`."""

    def learn(self) -> None:
        raise NotImplementedError

    def configure_optimizers(self) -> None:  # type: ignore[override]
        return None

    def training_step(self, step: Step, index: int) -> None:
        self.learn()
        self.trainer.should_stop = True

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        yield torch.zeros(())
