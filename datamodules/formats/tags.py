"""A BIO tag for each of the example's `tokens`, written as `(token, tag)` pairs.

A taught answer has a space after each opening bracket. A word then keeps the token ids that it has in the
query, which makes it easier to copy and to recognise. The parser takes pairs with or without it.
"""

import re
from collections.abc import Callable, Sequence

from datamodules.examples import Fields
from datamodules.formats.base import Format, Parsed

OUTSIDE = "O"
BETWEEN_PAIRS = re.compile(r"\s*,\s*|\s*")


class Tags(Format):
    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(labels)
        self.tags = (OUTSIDE, *(f"{place}-{kind}" for kind in labels for place in "BI"))
        self._tag = re.compile(rf"\s*,\s*({'|'.join(map(re.escape, self.tags))})(?=[\s,)]|$)\s*")
        self._any_tag = tuple(f" {tag})" for tag in self.tags)
        self._after = {
            f" {before})": tuple(f" {tag})" for tag in self.tags if not tag.startswith("I-") or tag[2:] == before[2:])
            for before in self.tags
        }

    def render(self, fields: Fields, target: list[str]) -> str:
        return " ".join(f"( {token}, {tag})" for token, tag in zip(fields["tokens"], target, strict=True))

    def parse(self, fields: Fields, output: str) -> Parsed:
        """Each token must come back, in order, with a known tag. Otherwise the whole query is `O`."""
        text = output.strip()
        tokens = fields["tokens"]
        tags = self._pairs(tokens, text)
        if tags is None and text.startswith("[") and text.endswith("]"):
            tags = self._pairs(tokens, text[1:-1].strip())
        return Parsed([OUTSIDE] * len(tokens), False) if tags is None else Parsed(tags, True)

    def _pairs(self, tokens: list[str], rest: str) -> list[str] | None:
        tags = []
        for number, token in enumerate(tokens):
            # The token is matched as it stands, since it may itself hold brackets, commas or quotes.
            starts = [rest]
            if number and (gap := BETWEEN_PAIRS.match(rest)):
                starts.insert(0, rest[gap.end() :])
            pair = next(filter(None, (self._pair(token, start) for start in starts)), None)
            if pair is None:
                return None
            tags.append(pair[0])
            rest = pair[1].lstrip()
        return None if rest else tags

    def _pair(self, token: str, text: str) -> tuple[str, str] | None:
        """The tag of `token` at the start of `text`, and the text that is left."""
        for opening, closing in (("(", ")"), ("", "")):
            inside = text.removeprefix(opening).lstrip()
            if not (text.startswith(opening) and inside.startswith(token)):
                continue
            match = self._tag.match(inside, len(token))
            if match and inside.startswith(closing, match.end()):
                return match[1], inside[match.end() + len(closing) :]
        return None

    def continuations(self, fields: Fields, written: Sequence[str]) -> tuple[str, ...]:
        number, tag_is_next = divmod(len(written), 2)
        if tag_is_next:
            return self._after[written[-2] if number else f" {OUTSIDE})"]
        return (_opening(fields, number),) if number < len(fields["tokens"]) else ()

    def longest(self, fields: Fields, size: Callable[[tuple[str, ...], bool], int]) -> int:
        numbers = range(len(fields["tokens"]))
        return sum(size((_opening(fields, n),), n == 0) for n in numbers) + len(numbers) * size(self._any_tag, False)


def _opening(fields: Fields, number: int) -> str:
    return f"{' ' if number else ''}( {fields['tokens'][number]},"
