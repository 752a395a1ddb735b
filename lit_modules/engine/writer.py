"""One answer while it is being written: what it takes next, when it stops, and what it expects to come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lit_modules.engine.grammar import Cursor
from lit_modules.engine.tree import Tokens

NGRAM = 3
LONGEST_DRAFT = 6


@dataclass(eq=False)
class Writer:
    prompt: Tokens
    limit: int
    is_over: Callable[[Tokens], bool]
    """Whether the last token ends the answer."""
    options: Sequence[Tokens] = ()
    """Whole answers to be scored."""
    cursor: Cursor | None = None
    """The last place at which the answer was legal."""
    constrained: bool = False

    tokens: Tokens = field(default_factory=list)
    legal: int = 0
    """How many tokens lead to `cursor`."""
    ended: bool = False
    scores: list[float] = field(default_factory=list)

    _followers: dict[tuple[int, ...], int] = field(default_factory=dict)
    _indexed: int = NGRAM
    _expected: int | None = None
    _streak: int = 0

    @property
    def done(self) -> bool:
        return self.ended or len(self.tokens) >= self.limit

    def choose(self, best: int, logits: Tensor, row: int) -> int:
        """The greedy token, or the best legal one."""
        if not (self.constrained and self.cursor) or best in self.cursor.allowed:
            return best
        allowed = list(self.cursor.allowed)
        return allowed[int(logits[row, allowed].argmax())]

    def push(self, token: int) -> None:
        if self.cursor and self.legal == len(self.tokens) and token in self.cursor.allowed:
            self.cursor, self.legal = self.cursor.after(token), self.legal + 1
        self.tokens.append(token)
        if self.constrained:
            self._skip_forced()
        else:
            self.ended = self.is_over(self.tokens)

    def _skip_forced(self) -> None:
        assert self.cursor
        for token in self.cursor.forced():
            self.cursor, self.legal = self.cursor.after(token), self.legal + 1
            self.tokens.append(token)
        self.ended = not self.cursor.allowed

    def held_to_format(self) -> "Writer":
        """The constrained twin of a free answer. The two agree up to the first illegal token."""
        twin = Writer(
            self.prompt,
            self.limit,
            self.is_over,
            (),
            self.cursor,
            True,
            self.tokens[: self.legal],
            self.legal,
        )
        twin._skip_forced()
        return twin

    def draft(self) -> Tokens:
        """A guess at the next tokens. A wrong guess costs time and never changes the answer."""
        if self.constrained:
            return []
        on_format = self.cursor and self.legal == len(self.tokens)
        guess = self.cursor.forced() if self.cursor and on_format else self._copied()
        return guess[: min(LONGEST_DRAFT, self.limit - len(self.tokens) - 1)]

    def _copied(self) -> Tokens:
        """What followed the last few tokens before. It is offered once such guesses have begun to come true."""
        if not self.tokens:
            return []
        text = self.prompt + self.tokens
        for place in range(self._indexed, len(text)):
            self._followers[tuple(text[place - NGRAM : place])] = place
        came_true = (
            self._expected is not None and text[self._indexed :] == text[self._expected :][: len(text) - self._indexed]
        )
        self._streak = self._streak + len(text) - self._indexed if came_true else 0
        self._indexed = len(text)
        self._expected = self._followers.get(tuple(text[-NGRAM:]))
        return [] if self._expected is None else text[self._expected : self._expected + self._streak]
