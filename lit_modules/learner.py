"""What every system that is trained by gradient steps shares: the optimiser step, the schedule and the loss."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torchmetrics import MeanMetric

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.hashing import stable_hash
from datamodules.module import ShopDataModule, Step
from datamodules.task import Task
from lit_modules import distributed
from lit_modules.quantization import bitsandbytes
from lit_modules.random_state import seed_device, seeded
from lit_modules.settings import TrainingSettings
from lit_modules.trainable import Trainable


def rate_factor(settings: TrainingSettings, step: int, steps: float) -> float:
    """Gives the share of the learning rate at this step. Training without an end keeps it all."""
    if math.isinf(steps):
        return 1.0
    warmup = math.ceil(settings.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    done = min(1, (step - warmup) / max(1, steps - warmup))
    return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[settings.schedule]


class Learner(Trainable):
    Settings: ClassVar[type[TrainingSettings]] = TrainingSettings
    settings: TrainingSettings

    def __init__(self, name: str, settings: TrainingSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__(name, settings, tasks)
        self.automatic_optimization = False  # A step is several packs, each with its own backward pass.
        self._validation_loss: dict[str, MeanMetric] = {}
        """It is made for each loop, since one that was reset in inference mode cannot be used outside it."""
        self.steps: float = 0
        """The length of the schedule."""
        self._sharded = False

    @property
    def chooses_on_validation(self) -> bool:
        return self.settings.keeps_best

    def stage_hyperparameters(self) -> list[dict[str, Any]]:
        if self.settings.keeps_best and not any(len(task.validation) for task in self.tasks.values()):
            raise UserError(
                "Choosing an epoch needs validation examples. Raise validation_size, or set keep_epoch=last."
            )
        return super().stage_hyperparameters()

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        """Yields parts whose sum is the mean loss of `examples`. Calling `shard` makes it a sum over all processes."""
        raise NotImplementedError

    def shard(self, count: int) -> Sequence[int]:
        """Tells which of a training step's examples this process takes. A learner that never asks does them all."""
        if not self.training or distributed.world_size() == 1:
            return range(count)
        self._sharded = True
        seed_device(stable_hash(f"{torch.initial_seed()}/{distributed.rank()}", 0))  # Else all would drop alike.
        return distributed.shard(range(count))

    def trainable(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Gives the trainable weights as an optimiser takes them. A group may have a rate of its own."""
        return [{"params": list(self.trainable().values())}]

    def _optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings
        if not self.trainable():
            raise UserError(f"'{self.name}' has no weights to train here. Load a method that trains, with no adapter.")
        groups = self.parameter_groups()
        if settings.optimizer == "paged_adamw_8bit":
            kind = bitsandbytes().optim.PagedAdamW8bit
            return kind(groups, settings.learning_rate, weight_decay=settings.weight_decay)
        kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
        return kind(groups, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)

    def configure_optimizers(self) -> Any:
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, ShopDataModule) and data.first_step:
            epochs = data.first_step // data.steps_per_epoch + (self.trainer.max_epochs or 0)
            self.steps = epochs * data.steps_per_epoch
        else:
            self.steps = self.trainer.estimated_stepping_batches
            self.steps = math.inf if self.steps < 0 else self.steps
        optimizer = self._optimizer()
        # The rate follows the Trainer's count of steps, which is right after any kind of resume.
        scheduler = LambdaLR(optimizer, lambda _: rate_factor(self.settings, self.steps_done, self.steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        """A restored optimiser has the rate of the schedule that it was saved under."""
        scheduler: Any = self.lr_schedulers()
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler.base_lrs, strict=True):
            group["lr"] = rate * rate_factor(self.settings, self.steps_done, self.steps)

    def on_train_batch_start(self, step: Step, index: int) -> None:
        # from_pretrained leaves dropout off. Lightning keeps the mode that it finds, and cannot reach a frozen base.
        self.train()

    def training_step(self, step: Step, index: int) -> Tensor:
        optimizer: Any = self.optimizers()
        scheduler: Any = self.lr_schedulers()
        groups = optimizer.optimizer.param_groups
        total = torch.zeros((), device=self.device)
        # Dropout follows from the step's number, so a resumed run needs no random state.
        # Processes have unequal numbers of packs, so gradients are exchanged once, after the last.
        with (
            seeded(stable_hash(str(step.number), self.settings.seed)),
            getattr(self.trainer.strategy, "block_backward_sync", nullcontext)(),
        ):
            for loss in self.losses(step.examples):
                self.manual_backward(loss)
                total += loss.detach()
                del loss  # An 8-bit layer's activations last as long as the graph does.
        weights = [weight for group in groups for weight in group["params"]]
        if distributed.world_size() > 1:
            total = self._exchange(total, weights)
        norm = torch.nn.utils.clip_grad_norm_(weights, self.settings.max_grad_norm, foreach=True)
        if not (total + norm).isfinite():
            raise UserError(
                f"The loss is {total.item()} and the gradient's norm {norm.item()} at step {step.number + 1}. "
                "Lower learning_rate."
            )
        optimizer.step()
        optimizer.zero_grad()
        self.record({"train/loss": total.item(), "train/learning_rate": groups[0]["lr"]})
        scheduler.step()
        return total

    def _exchange(self, loss: Tensor, weights: list[Tensor]) -> Tensor:
        """Sums the gradients over the processes, and gives the step's loss."""
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        flat = torch.cat([tensor.flatten() for tensor in (loss, *gradients)])
        flat = self.trainer.strategy.reduce(flat, reduce_op="sum") / (1 if self._sharded else distributed.world_size())
        for weight, gradient in zip(weights, flat[1:].split([weight.numel() for weight in weights]), strict=True):
            weight.grad = gradient.view_as(weight)
        return flat[0]

    def validation_step(self, step: Step, index: int) -> None:
        mean_loss = self._validation_loss.setdefault("mean", MeanMetric().to(self.device))
        if self.is_own_step(index):
            mean_loss.update(torch.stack(list(self.losses(step.examples))).sum(), len(step.examples))
        super().validation_step(step, index)

    def epoch_scores(self, prefix: str) -> dict[str, float]:
        if not self._validation_loss:
            return super().epoch_scores(prefix)
        loss = float(self._validation_loss.pop("mean").compute())
        return {"validation/loss": loss, **super().epoch_scores(prefix)}
