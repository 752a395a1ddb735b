"""What every trained system shares: the optimiser step, the schedule and validation."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.hashing import draw
from datamodules.module import Step
from datamodules.task import Task
from lit_modules import world
from lit_modules.quantization import bitsandbytes
from lit_modules.settings import TRAINING_KEYS, SystemSettings
from lit_modules.system import System


def learning_rate(settings: SystemSettings, step: int, steps: int) -> float:
    warmup = math.ceil(settings.warmup * steps)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    done = (step - warmup) / max(1, steps - warmup)
    decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return settings.learning_rate * decay[settings.schedule]


def token_weights(examples: Sequence[Example], lengths: Sequence[int]) -> list[float]:
    """The weight of each example's answer tokens in a step's loss.

    The loss is the mean over a task's tokens. In a mix each task counts by its share of the examples,
    so that long answers do not drown short ones.
    """
    rows, tokens = Counter(example.task for example in examples), Counter[str]()
    for example, length in zip(examples, lengths, strict=True):
        tokens[example.task] += length
    return [rows[example.task] / len(examples) / max(1, tokens[example.task]) for example in examples]


class Learner(System):
    def __init__(self, name: str, settings: SystemSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__(name, settings, tasks)
        self.automatic_optimization = False  # A step is several packs, each with its own backward pass.
        self.validation_metrics: Mapping[str, Metric] = {}
        self.validation_loss = MeanMetric()
        self.history: list[dict[str, float]] = []
        self._sharded = False
        self.steps = 0
        self.steps_done = 0
        self.train_rows: int | None = None
        """If set, this stage learns from only the first so many training examples."""

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        """Parts whose sum is the mean loss of `examples`. Calling `shard` makes it a sum over all processes."""
        raise NotImplementedError

    def shard(self, count: int) -> Sequence[int]:
        """Which of a training step's examples this process takes. A learner that never asks does all of them."""
        if not self.training or world.size() == 1:
            return range(count)
        self._sharded = True
        torch.manual_seed(draw(f"{torch.initial_seed()}/{world.rank()}", 0))  # Else all would drop the same units.
        return world.own(range(count))

    def recipes(self) -> list[dict[str, Any]]:
        """For each stage of training, what determines its weights besides the base, the examples and the prompt."""
        return [self.settings.hashed(include=TRAINING_KEYS)]

    def enter(self, number: int) -> None:
        """Get ready to train that stage, on top of the weights of the stage before."""

    def features(self) -> list[str]:
        """The item vectors that the weights rely on."""
        return []

    def start_learning(self) -> None:
        """Create the weights to be trained, if loading did not."""

    def save(self, folder: Path) -> None:
        raise NotImplementedError

    def restore(self, folder: Path) -> None:
        """Take on the weights that `save` wrote."""
        raise NotImplementedError

    def trainable(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights, settings = list(self.trainable().values()), self.settings
        if settings.optimizer == "paged_adamw_8bit":
            return bitsandbytes().optim.PagedAdamW8bit(
                weights, settings.learning_rate, weight_decay=settings.weight_decay
            )
        kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
        return kind(weights, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)

    def on_train_epoch_start(self) -> None:
        self.train()  # from_pretrained leaves dropout off, and Lightning keeps the mode that it finds.

    def training_step(self, step: Step, index: int) -> None:
        # Rate and dropout follow from the step's number, so a resumed run needs no other state.
        torch.manual_seed(draw(str(step.number), self.settings.seed))
        rate = learning_rate(self.settings, step.number, self.steps)
        optimizer: Any = self.optimizers()
        for group in optimizer.optimizer.param_groups:
            group["lr"] = rate
        total = torch.zeros((), device=self.device)
        # Processes have unequal numbers of packs, so gradients are exchanged once, after the last.
        with getattr(self.trainer.strategy, "block_backward_sync", nullcontext)():
            for loss in self.losses(step.examples):
                self.manual_backward(loss)
                total += loss.detach()
                del loss  # An 8-bit layer's activations last as long as the graph does.
        weights = [weight for group in optimizer.optimizer.param_groups for weight in group["params"]]
        if world.size() > 1:
            total = self._exchange(total, weights)
        norm = torch.nn.utils.clip_grad_norm_(weights, self.settings.max_grad_norm, foreach=True)
        if not (total + norm).isfinite():
            raise UserError(
                f"The loss is {total.item()} and the gradient's norm {norm.item()} at step {step.number + 1}. "
                "Lower learning_rate."
            )
        optimizer.step()
        optimizer.zero_grad()
        self.steps_done = step.number + 1
        self._record({"train/loss": total.item(), "train/learning_rate": rate})

    def _exchange(self, loss: Tensor, weights: list[Tensor]) -> Tensor:
        """Sum the gradients over the processes. Returns the step's loss."""
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        flat = torch.cat([own.flatten() for own in (loss, *gradients)])
        flat = self.trainer.strategy.reduce(flat, reduce_op="sum") / (1 if self._sharded else world.size())
        for weight, gradient in zip(weights, flat[1:].split([weight.numel() for weight in weights]), strict=True):
            weight.grad = gradient.view_as(weight)
        return flat[0]

    def validation_step(self, step: Step, index: int) -> None:
        # Sharded weights need every process in every pass. Otherwise processes take chunks in turn.
        if self.settings.strategy != "fsdp" and index % world.size() != world.rank():
            return
        task, examples = self.tasks[step.examples[0].task], step.examples
        self.validation_loss.update(torch.stack(list(self.losses(examples))).sum(), len(examples))
        answers = self.answer(task, examples)[: len(examples)]
        self.validation_metrics[task.name].update([answer.sample(self.name) for answer in answers])

    def on_validation_epoch_end(self) -> None:
        values = {"validation/loss": float(self.validation_loss.compute())}
        self.validation_loss.reset()
        for task, metric in self.validation_metrics.items():
            values |= {f"validation/{task}/{name}": value for name, value in metric.compute().items()}
            metric.reset()
        self._record({name: float(value) for name, value in values.items()})

    def _record(self, values: dict[str, float]) -> None:
        self.log_dict(values, batch_size=1)
        self.history.append({"step": self.steps_done, **values})
