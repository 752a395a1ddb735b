"""The ban on repeats within one answer."""

from collections.abc import Callable

from lit_modules.engine.tree import Tokens

LONG_RUN = 4
"""A repeat that is so many times the size is stopped even within a word, so that no loop goes on."""


class RepeatBan:
    """Forbids the token that would complete a run for the second time.

    A ban within a word or a number would only misspell it, and turn 1.5 into 1.25. So it waits for the next word.
    Letter case does not count, since a model would else write the same sentence again in capitals.
    """

    def __init__(self, size: int, begins_word: Callable[[int, int], bool], spellings: Callable[[int], Tokens]) -> None:
        """`begins_word` is told a token's predecessor and the token. `spellings` gives the tokens that count as one."""
        self.sizes = (size, LONG_RUN * size)
        self.begins_word = begins_word
        self.spellings = spellings
        self._followers: dict[tuple[int, ...], list[int]] = {}

    def _start(self, written: Tokens, size: int) -> tuple[int, ...]:
        return tuple(self.spellings(token)[0] for token in written[1 - size :])

    def banned(self, written: Tokens) -> Tokens:
        starts = (self._start(written, size) for size in self.sizes if len(written) >= size - 1)
        return [token for start in starts for token in self._followers.get(start, ())]

    def note(self, written: Tokens, token: int) -> None:
        for size in self.sizes:
            if len(written) >= size - 1 and (size == self.sizes[-1] or self.begins_word(written[-1], token)):
                self._followers.setdefault(self._start(written, size), []).extend(self.spellings(token))
