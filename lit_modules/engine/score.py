"""The likelihood of given answers: the training loss and the scores of options."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import UserError
from lit_modules.engine.runner import Runner
from lit_modules.engine.tree import Tokens

BLOCK_LOGITS = 2**21


class _CrossEntropy(torch.autograd.Function):
    """A weighted sum of losses in float32, a block of rows at a time.

    The stock function would hold four float32 copies of all the logits, more than a small model's activations.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        total = weights.new_zeros(())
        context.gradient = torch.empty_like(logits)
        rows = max(1, BLOCK_LOGITS // logits.shape[1])
        for block, gradient, target, weight in zip(
            *(tensor.split(rows) for tensor in (logits, context.gradient, targets[:, None], weights[:, None])),
            strict=True,
        ):
            log_probabilities = block.log_softmax(-1, dtype=torch.float32)
            total -= (log_probabilities.gather(1, target) * weight).sum()
            gradient.copy_(log_probabilities.exp_().mul_(weight).scatter_add_(1, target, -weight))
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        return vars(context).pop("gradient").mul_(scale), None, None


def answer_losses(
    runner: Runner, prompts: Sequence[Tokens], answers: Sequence[Tokens], weights: Sequence[float]
) -> Iterator[Tensor]:
    """Each pack's part of the weighted sum of the answer tokens' losses."""
    sequences = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]
    for pack, logits in runner.last_logits(sequences, [len(answer) for answer in answers]):
        targets = runner.tensor([token for number in pack for token in answers[number]])
        scale = runner.tensor([weights[number] for number in pack for _ in answers[number]])
        yield _CrossEntropy.apply(logits, targets, scale)
        del logits  # Else they and their graph would last through the next pack's forward pass.


def greedy(logits: Tensor) -> Tokens:
    values, tokens = logits.max(-1)
    if -1 in (best := tokens.where(values.isfinite(), -1).tolist()):
        raise UserError("The model gives logits that are not finite. Check its weights, or use --dtype float32.")
    return best


def option_scores(
    logits: Tensor, rows: Sequence[np.ndarray], options: Sequence[Tokens], stop_token_ids: Tokens
) -> list[float]:
    """The log-probability of writing each option and then stopping.

    `rows` names, for each option, the row of `logits` that predicts each of its tokens, and then its end.
    """
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    scores = log_probabilities[:, stop_token_ids].logsumexp(-1)[[int(path[-1]) for path in rows]].cpu().numpy()
    steps = log_probabilities[np.concatenate([path[:-1] for path in rows]), np.concatenate(options)].cpu().numpy()
    return (scores + np.add.reduceat(steps, np.cumsum([0, *map(len, options[:-1])]))).tolist()
