"""The likelihood of given answers: the training loss and the scores of options."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lit_modules.engine.runner import Runner
from lit_modules.engine.tree import Tokens


def answer_losses(
    runner: Runner, prompts: Sequence[Tokens], answers: Sequence[Tokens], weights: Sequence[float]
) -> Iterator[Tensor]:
    """Each pack's part of the weighted sum of the answer tokens' losses."""
    sequences = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]
    for pack, logits in runner.last_logits(sequences, [len(answer) for answer in answers]):
        targets = runner.tensor([token for number in pack for token in answers[number]])
        scale = runner.tensor([weights[number] for number in pack for _ in answers[number]])
        yield functional.cross_entropy(logits.float(), targets, reduction="none") @ scale


def option_scores(
    logits: Tensor, rows: Sequence[np.ndarray], options: Sequence[Tokens], closers: Tokens
) -> list[float]:
    """The log-probability of writing each option and then stopping.

    `rows` names, for each option, the row of `logits` that predicts each of its tokens, and then its end.
    """
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    scores = log_probabilities[:, closers].logsumexp(-1)[[int(path[-1]) for path in rows]].cpu().numpy()
    steps = log_probabilities[np.concatenate([path[:-1] for path in rows]), np.concatenate(options)].cpu().numpy()
    return (scores + np.add.reduceat(steps, np.cumsum([0, *map(len, options[:-1])]))).tolist()
