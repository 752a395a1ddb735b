"""The same answers from plain batches, for models to which a tree mask does not apply."""

from collections import abc
from collections.abc import Iterator, Mapping
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from lit_modules.engine.runner import Runner
from lit_modules.engine.score import greedy, option_scores
from lit_modules.engine.sequence import Sequence
from lit_modules.engine.tree import Tokens

ROWS = 16


def generate(runner: Runner, sequences: abc.Sequence[Sequence], stop_token_ids: Tokens) -> Iterator[Sequence]:
    def length(sequence: Sequence) -> int:
        return len(sequence.prompt) + len(sequence.tokens)

    def needs_equal_length(sequence: Sequence) -> bool:
        # A row must reach a rotary switch by its own length, and not by that of a batch mate.
        return length(sequence) <= runner.rope_switch < longest or not runner.ignores_left_padding

    # A finished row goes on growing until its whole batch is done.
    longest = max(map(length, sequences), default=0) + max((sequence.limit for sequence in sequences), default=0)
    ordered = sorted(sequences, key=length)
    for _, group in groupby(ordered, key=lambda sequence: needs_equal_length(sequence) and length(sequence)):
        alike = list(group)
        size = ROWS if runner.generates_in_batches else 1
        for start in range(0, len(alike), size):
            batch = alike[start : start + size]
            for sequence in batch:
                _score(runner, sequence, stop_token_ids)
            rows = [sequence.prompt + sequence.tokens for sequence in batch]
            width = max(map(len, rows))
            inputs = runner.inputs([[0] * (width - len(row)) + row for row in rows])
            mask = runner.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
            write(runner, batch, {**inputs, "attention_mask": mask}, [len(sequence.tokens) for sequence in batch])
            yield from batch


def _score(runner: Runner, sequence: Sequence, stop_token_ids: Tokens) -> None:
    branches = [sequence.prompt + option for option in sequence.options]
    counts = [len(o) + 1 for o in sequence.options]
    sequence.scores = [0.0] * len(branches)
    for pack, logits in runner.last_logits(branches, counts):
        rows = np.split(np.arange(len(logits)), np.cumsum([counts[number] for number in pack[:-1]], dtype=int))
        scores = option_scores(logits, rows, [sequence.options[number] for number in pack], stop_token_ids)
        for number, score in zip(pack, scores, strict=True):
            sequence.scores[number] = score


def write(runner: Runner, sequences: abc.Sequence[Sequence], inputs: Mapping[str, Tensor], starts: list[int]) -> None:
    """Let `generate` run the model while the sequences choose the tokens. `inputs` holds `starts` of their tokens."""
    width = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        best = greedy(logits)
        chosen = torch.full_like(logits, -torch.inf)
        for row, sequence in enumerate(sequences):
            place = starts[row] + ids.shape[1] - width
            if place == len(sequence.tokens) and not sequence.done:
                sequence.push(sequence.choose(best[row], logits, row))
            chosen[row, sequence.tokens[place] if place < len(sequence.tokens) else 0] = 0
        return chosen

    def finished(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
        return runner.tensor([sequence.done for sequence in sequences])

    runner.stock_generate(
        **inputs,
        max_new_tokens=max(sequence.limit - start for sequence, start in zip(sequences, starts, strict=True)),
        logits_processor=[choose],
        stopping_criteria=[finished],
    )
