"""Greedy generation that keeps its batch full and verifies drafts."""

from collections import abc, deque
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lit_modules.engine import plain
from lit_modules.engine.attention import RowLayout, TreeLayout
from lit_modules.engine.cache import KVCache
from lit_modules.engine.runner import Runner
from lit_modules.engine.score import greedy, option_scores
from lit_modules.engine.sequence import Sequence
from lit_modules.engine.tree import Tokens, Tree, shared_length


@torch.no_grad()
def generate(runner: Runner, sequences: abc.Sequence[Sequence], stop_token_ids: Tokens) -> Iterator[Sequence]:
    """Complete the sequences' answers and score their options. Yields each sequence once it is done."""
    yield from (sequence for sequence in sequences if sequence.done)
    waiting = [sequence for sequence in sequences if not sequence.done]
    within = [sequence for sequence in waiting if len(sequence.prompt) + sequence.limit <= runner.max_tree_length]
    beyond = [sequence for sequence in waiting if len(sequence.prompt) + sequence.limit > runner.max_tree_length]
    if within:
        yield from Scheduler(runner, within, stop_token_ids).run()
    yield from plain.generate(runner, beyond, stop_token_ids)


def _within_reach(logits: Tensor, sequences: abc.Sequence[Sequence]) -> Tensor:
    """Constrained sequences look at logits row by row, and on a GPU each look would wait for it."""
    return logits.cpu() if any(sequence.constrained for sequence in sequences) else logits


def _follow(
    sequence: Sequence,
    branches: abc.Sequence[Tokens],
    rows: abc.Sequence[abc.Sequence[int]],
    best: Tokens,
    logits: Tensor,
) -> tuple[int, int]:
    """Take greedy tokens for as long as they lie on a branch. Returns that branch and the steps along it."""
    alive = list(range(len(branches)))
    depth = 0
    while True:
        row = rows[alive[0]][depth]
        token = sequence.choose(best[row], logits, row)
        sequence.push(token)
        still = [number for number in alive if branches[number][depth : depth + 1] == [token]]
        if sequence.done or not still:
            return alive[0], depth
        alive = still
        depth = depth + 1


class Scheduler:
    def __init__(self, runner: Runner, sequences: list[Sequence], stop_token_ids: Tokens) -> None:
        self.runner = runner
        self.stop_token_ids = stop_token_ids
        self.settings = runner.settings
        prompts = [sequence.prompt for sequence in sequences]
        self.shared = min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        self.prefix: Tensor | None = None
        if self.shared:
            layout = TreeLayout(Tree.of([prompts[0][: self.shared]]), keep=True)
            runner.logits(layout, np.array([0]))
            self.prefix = layout.kept()
        # Scoring gains most from neighbours that share text, and generating from rows of like length.
        sequences = sorted(sequences, key=lambda sequence: sequence.prompt)
        if not sequences[0].options:
            sequences.sort(key=lambda sequence: -len(sequence.prompt) - sequence.limit)
        self.waiting = deque(sequences)
        self.longest = max(len(sequence.prompt) + sequence.limit for sequence in sequences) - self.shared
        fit = self.settings.cache_mb * 2**20 // (runner.token_bytes * KVCache.room(self.longest))
        # After long prompts and short answers, a few rows already make the decoding steps a small part of the work.
        read = sum(map(len, prompts)) / len(prompts) - self.shared
        enough = int(2 * self.settings.pack_tokens * max(sequence.limit + 1 for sequence in sequences) / read)
        self.capacity = max(1, min(fit, enough, self.settings.rows, len(sequences) + 1))
        self.cache: KVCache | None = None
        self.active: list[Sequence] = []
        # In float32 a CPU is soon bound by arithmetic, and a wrong guess costs nearly as much as a right one saves.
        self._is_compute_bound = runner.model.device.type == "cpu" and runner.model.dtype == torch.float32

    def run(self) -> Iterator[Sequence]:
        while self.waiting or self.active:
            newcomers = self._next_pack()
            yield from self._prefill(newcomers) if newcomers else self._decode()

    def _next_pack(self) -> list[Sequence]:
        """The sequences to start now. None, if the free rows are too few to be worth a pass."""
        free = self.capacity - len(self.active)
        size = count = 0
        previous: Tokens = []
        for sequence in islice(self.waiting, free):
            cached = max(self.shared, shared_length(previous, sequence.prompt))
            size += len(sequence.prompt) - cached + len(sequence.tokens) + sum(map(len, sequence.options))
            if count and size > self.settings.pack_tokens:
                break
            previous = sequence.prompt
            count = count + 1
        worth_it = size >= self.settings.pack_tokens / 2 or count == len(self.waiting) or free >= self.capacity / 4
        return [self.waiting.popleft() for _ in range(count if worth_it else 0)]

    def _draft(self, sequence: Sequence) -> Tokens:
        # The fewer rows share a step's fixed cost, the less a wrong guess adds to it.
        draft_ratio = 0.75 + self.settings.pack_tokens / 64 / max(1, len(self.active))
        if self._is_compute_bound:
            draft_ratio *= 0.4
        return sequence.draft(draft_ratio) if self.settings.drafts else []

    def _prefill(self, sequences: list[Sequence]) -> Iterator[Sequence]:
        branches = [list(sequence.options) or [self._draft(sequence)] for sequence in sequences]
        trunks = [sequence.prompt[self.shared :] + sequence.tokens for sequence in sequences]
        tree = Tree.of([trunk + branch for trunk, options in zip(trunks, branches, strict=True) for branch in options])
        every = [branch for options in branches for branch in options]
        tails = [path[-len(branch) - 1 :] for path, branch in zip(tree.paths, every, strict=True)]
        wanted = np.unique(np.concatenate(tails))
        rows = [np.searchsorted(wanted, tail) for tail in tails]
        layout = TreeLayout(tree, self.prefix, keep=True)
        logits = _within_reach(self.runner.logits(layout, wanted), sequences)
        best = greedy(logits)
        if any(sequence.options for sequence in sequences):
            scores = option_scores(logits, rows, every, self.stop_token_ids)

        first = 0
        staying = {}
        for sequence, trunk, options in zip(sequences, trunks, branches, strict=True):
            span = slice(first, first := first + len(options))
            sequence.scores = scores[span] if sequence.options else []
            branch, steps = _follow(sequence, options, [path.tolist() for path in rows[span]], best, logits)
            if sequence.done:
                yield sequence
            else:
                staying[sequence] = tree.paths[span][branch][: len(trunk) + steps]
        if staying:
            self.cache = self.cache or KVCache(layout.states, self.capacity, self.longest)
            self.cache.admit(list(staying.values()), layout.states)
            self.active += staying

    def _decode(self) -> Iterator[Sequence]:
        assert self.cache is not None
        drafts = [self._draft(sequence) for sequence in self.active]
        feeds = [
            sequence.tokens[self.shared + cached - len(sequence.prompt) :] + draft
            for sequence, cached, draft in zip(self.active, self.cache.lengths, drafts, strict=True)
        ]
        ends = np.cumsum([len(feed) for feed in feeds])
        wanted = np.concatenate([np.arange(end - len(draft) - 1, end) for end, draft in zip(ends, drafts, strict=True)])
        layout = RowLayout(self.cache, self.prefix, feeds)
        logits = _within_reach(self.runner.logits(layout, wanted), self.active)
        best = greedy(logits)
        first = 0
        for row, (sequence, feed, draft) in enumerate(zip(self.active, feeds, drafts, strict=True)):
            _, steps = _follow(sequence, [draft], [range(first, first := first + len(draft) + 1)], best, logits)
            self.cache.lengths[row] += len(feed) - len(draft) + steps
        for row in reversed(range(len(self.active))):
            if (sequence := self.active[row]).done:
                self.cache.remove(row)
                self.active[row] = self.active[-1]
                self.active.pop()
                yield sequence
