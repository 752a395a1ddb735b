"""One answer while it is being written: what it takes next, when it stops, and what it expects to come."""

import sys
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle, islice, takewhile

import torch
from torch import Tensor

from lit_modules.engine.grammar import Cursor
from lit_modules.engine.repeats import RepeatBan
from lit_modules.engine.tree import Tokens

LONGEST_MATCH = 8
LONGEST_DRAFT = 6


@dataclass(eq=False)
class Sequence:
    prompt: Tokens
    limit: int
    is_over: Callable[[Tokens], bool]
    """Whether the last token ends the answer."""
    options: abc.Sequence[Tokens] = ()
    """Whole answers to be scored."""
    cursor: Cursor | None = None
    """The last place at which the answer was legal."""
    constrained: bool = False

    tokens: Tokens = field(default_factory=list)
    legal: int = 0
    """How many tokens lead to `cursor`."""
    ended: bool = False
    scores: list[float] = field(default_factory=list)
    no_repeat: RepeatBan | None = None

    _text: str = ""
    """The prompt and the answer with a character per token, so that `rfind` can search them."""

    @property
    def done(self) -> bool:
        return self.ended or len(self.tokens) >= self.limit

    def choose(self, best: int, logits: Tensor, row: int) -> int:
        """The greedy token, or the best legal one."""
        if self.no_repeat and best in (banned := self.no_repeat.banned(self.tokens)):
            return int(logits[row].index_fill(0, logits.new_tensor(banned, dtype=torch.long), -torch.inf).argmax())
        if not (self.constrained and self.cursor) or best in self.cursor.allowed:
            return best
        allowed = list(self.cursor.allowed)
        return allowed[int(logits[row, allowed].argmax())]

    def push(self, token: int) -> None:
        if self.no_repeat:
            self.no_repeat.note(self.tokens, token)
        if self.cursor and self.legal == len(self.tokens) and token in self.cursor.allowed:
            self.cursor = self.cursor.after(token)
            self.legal = self.legal + 1
        self.tokens.append(token)
        if self.constrained:
            self._skip_forced()
        else:
            self.ended = self.is_over(self.tokens)

    def _skip_forced(self) -> None:
        assert self.cursor
        for token in self.cursor.forced():
            self.cursor = self.cursor.after(token)
            self.legal = self.legal + 1
            self.tokens.append(token)
        self.ended = not self.cursor.allowed

    def constrained_copy(self) -> "Sequence":
        """The constrained copy of a free answer. The two agree up to the first illegal token."""
        copy = Sequence(
            self.prompt,
            self.limit,
            self.is_over,
            (),
            self.cursor,
            True,
            self.tokens[: self.legal],
            self.legal,
        )
        copy._skip_forced()
        return copy

    def draft(self, draft_ratio: float) -> Tokens:
        """A guess at the next tokens. A wrong guess costs time and never changes the answer."""
        if self.constrained:
            return []
        on_format = self.cursor and self.legal == len(self.tokens)
        guess = self.cursor.forced() if self.cursor and on_format else self._copied(draft_ratio)
        return guess[: min(LONGEST_DRAFT, self.limit - len(self.tokens) - 1)]

    def _copied(self, draft_ratio: float) -> Tokens:
        """What followed the last tokens before: `draft_ratio` tokens for each one that matches."""
        if not self.tokens:
            return []
        tokens = self.prompt + self.tokens
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        matched = after = 0
        end = len(self.prompt) if self.no_repeat else -1  # An answer that may not repeat itself goes on otherwise.
        while matched < LONGEST_MATCH and (start := self._text.rfind(self._text[-matched - 1 :], 0, end)) >= 0:
            matched += 1
            after = start + matched
        following = islice(cycle(tokens[after : after + LONGEST_DRAFT]), min(LONGEST_DRAFT, int(matched * draft_ratio)))
        return list(takewhile(lambda token: token >= 0, following))  # A model never writes a virtual token.
