"""What a format allows next, token by token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lit_modules.engine.tree import Tokens

Trie = dict[int, Any]
"""Each token leads to another trie, or to the piece of text that it completes."""


def trie_of(pieces: Sequence[str], piece_tokens: Sequence[Tokens], end: int) -> Trie:
    """A piece with which another begins is completed by the token `end`, so it must be an answer's last."""
    root: Trie = {}
    for piece, tokens in sorted(zip(pieces, piece_tokens, strict=True), key=lambda pair: -len(pair[1])):
        node = root
        for token in tokens[:-1]:
            node = node.setdefault(token, {})
        if isinstance(longer := node.setdefault(tokens[-1], piece), dict):
            longer[end] = piece
    return root


@dataclass(frozen=True)
class Cursor:
    """A place in a legal answer."""

    trie_after: Callable[[tuple[str, ...]], Trie]
    written: tuple[str, ...]
    allowed: Trie
    """Empty when the answer is complete."""

    @classmethod
    def start(cls, trie_after: Callable[[tuple[str, ...]], Trie]) -> "Cursor":
        return cls(trie_after, (), trie_after(()))

    def after(self, token: int) -> "Cursor":
        node = self.allowed[token]
        if isinstance(node, dict):
            return Cursor(self.trie_after, self.written, node)
        written = (*self.written, node)
        return Cursor(self.trie_after, written, self.trie_after(written))

    def forced(self) -> Tokens:
        """The tokens that leave no choice."""
        tokens = []
        cursor = self
        while len(cursor.allowed) == 1:
            tokens.append(next(iter(cursor.allowed)))
            cursor = cursor.after(tokens[-1])
        return tokens
