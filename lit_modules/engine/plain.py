"""The same answers from plain batches, for models to which a tree mask does not apply."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from lit_modules.engine.runner import Runner
from lit_modules.engine.score import greedy, option_scores
from lit_modules.engine.tree import Tokens
from lit_modules.engine.writer import Writer

ROWS = 16


def generate(runner: Runner, writers: Sequence[Writer], closers: Tokens) -> Iterator[Writer]:
    def length(writer: Writer) -> int:
        return len(writer.prompt) + len(writer.tokens)

    def needs_equal_length(writer: Writer) -> bool:
        # A row must reach a rotary switch by its own length, and not by that of a batch mate.
        return length(writer) <= runner.rope_switch < longest or not runner.ignores_left_padding

    # A finished row goes on growing until its whole batch is done.
    longest = max(map(length, writers), default=0) + max((writer.limit for writer in writers), default=0)
    ordered = sorted(writers, key=length)
    for _, group in groupby(ordered, key=lambda writer: needs_equal_length(writer) and length(writer)):
        alike = list(group)
        size = ROWS if runner.generates_in_batches else 1
        for start in range(0, len(alike), size):
            batch = alike[start : start + size]
            for writer in batch:
                _score(runner, writer, closers)
            rows = [writer.prompt + writer.tokens for writer in batch]
            width = max(map(len, rows))
            inputs = runner.inputs([[0] * (width - len(row)) + row for row in rows])
            mask = runner.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
            write(runner, batch, {**inputs, "attention_mask": mask}, [len(writer.tokens) for writer in batch])
            yield from batch


def _score(runner: Runner, writer: Writer, closers: Tokens) -> None:
    sequences, counts = (
        [writer.prompt + option for option in writer.options],
        [len(o) + 1 for o in writer.options],
    )
    writer.scores = [0.0] * len(sequences)
    for pack, logits in runner.last_logits(sequences, counts):
        rows = np.split(np.arange(len(logits)), np.cumsum([counts[number] for number in pack[:-1]], dtype=int))
        scores = option_scores(logits, rows, [writer.options[number] for number in pack], closers)
        for number, score in zip(pack, scores, strict=True):
            writer.scores[number] = score


def write(runner: Runner, writers: Sequence[Writer], inputs: Mapping[str, Tensor], starts: list[int]) -> None:
    """Let `generate` run the model while the writers choose the tokens. `inputs` holds `starts` of their tokens."""
    width = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        best, chosen = greedy(logits), torch.full_like(logits, -torch.inf)
        for row, writer in enumerate(writers):
            place = starts[row] + ids.shape[1] - width
            if place == len(writer.tokens) and not writer.done:
                writer.push(writer.choose(best[row], logits, row))
            chosen[row, writer.tokens[place] if place < len(writer.tokens) else 0] = 0
        return chosen

    def finished(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
        return runner.tensor([writer.done for writer in writers])

    runner.stock_generate(
        **inputs,
        max_new_tokens=max(writer.limit - start for writer, start in zip(writers, starts, strict=True)),
        logits_processor=[choose],
        stopping_criteria=[finished],
    )
