"""Greedy generation that keeps its batch full and verifies drafts."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lit_modules.engine import plain
from lit_modules.engine.attention import RowLayout, TreeLayout
from lit_modules.engine.cache import RowCache
from lit_modules.engine.runner import Runner
from lit_modules.engine.score import greedy, option_scores
from lit_modules.engine.tree import Tokens, Tree, shared_length
from lit_modules.engine.writer import Writer


@torch.no_grad()
def generate(runner: Runner, writers: Sequence[Writer], closers: Tokens) -> Iterator[Writer]:
    """Complete the writers' answers and score their options. Yields each writer once it is done."""
    yield from (writer for writer in writers if writer.done)
    waiting = [writer for writer in writers if not writer.done]
    within = [writer for writer in waiting if len(writer.prompt) + writer.limit <= runner.reach]
    beyond = [writer for writer in waiting if len(writer.prompt) + writer.limit > runner.reach]
    if within:
        yield from _Batch(runner, within, closers).run()
    yield from plain.generate(runner, beyond, closers)


def _within_reach(logits: Tensor, writers: Sequence[Writer]) -> Tensor:
    """Constrained writers look at logits row by row, and on a GPU each look would wait for it."""
    return logits.cpu() if any(writer.constrained for writer in writers) else logits


def _follow(
    writer: Writer, branches: Sequence[Tokens], rows: Sequence[Sequence[int]], best: Tokens, logits: Tensor
) -> tuple[int, int]:
    """Take greedy tokens for as long as they lie on a branch. Returns that branch and the steps along it."""
    alive, depth = list(range(len(branches))), 0
    while True:
        row = rows[alive[0]][depth]
        token = writer.choose(best[row], logits, row)
        writer.push(token)
        still = [number for number in alive if branches[number][depth : depth + 1] == [token]]
        if writer.done or not still:
            return alive[0], depth
        alive, depth = still, depth + 1


class _Batch:
    def __init__(self, runner: Runner, writers: list[Writer], closers: Tokens) -> None:
        self.runner, self.closers, self.settings = runner, closers, runner.settings
        prompts = [writer.prompt for writer in writers]
        self.shared = min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        self.prefix: Tensor | None = None
        if self.shared:
            layout = TreeLayout(Tree.of([prompts[0][: self.shared]]), keep=True)
            runner.logits(layout, np.array([0]))
            self.prefix = layout.kept()
        # Scoring gains most from neighbours that share text, and generating from rows of like length.
        writers = sorted(writers, key=lambda writer: writer.prompt)
        if not writers[0].options:
            writers.sort(key=lambda writer: -len(writer.prompt) - writer.limit)
        self.waiting = deque(writers)
        self.longest = max(len(writer.prompt) + writer.limit for writer in writers) - self.shared
        fit = self.settings.cache_mb * 2**20 // (runner.token_bytes * RowCache.room(self.longest))
        # After long prompts and short answers, a few rows already make the decoding steps a small part of the work.
        read = sum(map(len, prompts)) / len(prompts) - self.shared
        enough = int(2 * self.settings.pack_tokens * max(writer.limit + 1 for writer in writers) / read)
        self.capacity = max(1, min(fit, enough, self.settings.rows, len(writers) + 1))
        self.cache: RowCache | None = None
        self.active: list[Writer] = []

    def run(self) -> Iterator[Writer]:
        while self.waiting or self.active:
            newcomers = self._next_pack()
            yield from self._prefill(newcomers) if newcomers else self._decode()

    def _next_pack(self) -> list[Writer]:
        """The writers to start now. None, if the free rows are too few to be worth a pass."""
        free = self.capacity - len(self.active)
        size = count = 0
        previous: Tokens = []
        for writer in islice(self.waiting, free):
            own = max(self.shared, shared_length(previous, writer.prompt))
            size += len(writer.prompt) - own + len(writer.tokens) + sum(map(len, writer.options))
            if count and size > self.settings.pack_tokens:
                break
            previous, count = writer.prompt, count + 1
        worth_it = size >= self.settings.pack_tokens / 2 or count == len(self.waiting) or free >= self.capacity / 4
        return [self.waiting.popleft() for _ in range(count if worth_it else 0)]

    def _draft(self, writer: Writer) -> Tokens:
        # The fewer rows share a step's fixed cost, the less a wrong guess adds to it.
        boldness = 0.75 + self.settings.pack_tokens / 64 / max(1, len(self.active))
        return writer.draft(boldness) if self.settings.drafts else []

    def _prefill(self, writers: list[Writer]) -> Iterator[Writer]:
        branches = [list(writer.options) or [self._draft(writer)] for writer in writers]
        trunks = [writer.prompt[self.shared :] + writer.tokens for writer in writers]
        tree = Tree.of([trunk + branch for trunk, own in zip(trunks, branches, strict=True) for branch in own])
        every = [branch for own in branches for branch in own]
        tails = [path[-len(branch) - 1 :] for path, branch in zip(tree.paths, every, strict=True)]
        wanted = np.unique(np.concatenate(tails))
        rows = [np.searchsorted(wanted, tail) for tail in tails]
        layout = TreeLayout(tree, self.prefix, keep=True)
        logits = _within_reach(self.runner.logits(layout, wanted), writers)
        best = greedy(logits)
        if any(writer.options for writer in writers):
            scores = option_scores(logits, rows, every, self.closers)

        first, staying = 0, {}
        for writer, trunk, own in zip(writers, trunks, branches, strict=True):
            mine = slice(first, first := first + len(own))
            writer.scores = scores[mine] if writer.options else []
            branch, steps = _follow(writer, own, [path.tolist() for path in rows[mine]], best, logits)
            if writer.done:
                yield writer
            else:
                staying[writer] = tree.paths[mine][branch][: len(trunk) + steps]
        if staying:
            self.cache = self.cache or RowCache(layout.states, self.capacity, self.longest)
            self.cache.admit(list(staying.values()), layout.states)
            self.active += staying

    def _decode(self) -> Iterator[Writer]:
        assert self.cache is not None
        drafts = [self._draft(writer) for writer in self.active]
        feeds = [
            writer.tokens[self.shared + cached - len(writer.prompt) :] + draft
            for writer, cached, draft in zip(self.active, self.cache.lengths, drafts, strict=True)
        ]
        ends = np.cumsum([len(feed) for feed in feeds])
        wanted = np.concatenate([np.arange(end - len(draft) - 1, end) for end, draft in zip(ends, drafts, strict=True)])
        layout = RowLayout(self.cache, self.prefix, feeds)
        logits = _within_reach(self.runner.logits(layout, wanted), self.active)
        best, first = greedy(logits), 0
        for row, (writer, feed, draft) in enumerate(zip(self.active, feeds, drafts, strict=True)):
            _, steps = _follow(writer, [draft], [range(first, first := first + len(draft) + 1)], best, logits)
            self.cache.lengths[row] += len(feed) - len(draft) + steps
        for row in reversed(range(len(self.active))):
            if (writer := self.active[row]).done:
                self.cache.remove(row)
                self.active[row] = self.active[-1]
                self.active.pop()
                yield writer
