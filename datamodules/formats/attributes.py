"""A product's attributes, as a JSON object. A target or a prediction has a list of values for each attribute."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datamodules.examples import Fields
from datamodules.formats.base import Format, Parsed, choices_line
from datamodules.text import flat_text, visible

Values = dict[str, list[str]]
WORD = re.compile(r"[^\s,;|()\[\]]+")
FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
NO_VALUE = {"", "n/a", "null", "nan"}
MAX_PAIRS = 16
MAX_VALUE_WORDS = 6
MAX_SOURCE_WORDS = 60
"""Constrained decoding takes at most so many pairs, of so many words, from so many words of the input."""


def value_key(text: str) -> str:
    return " ".join(visible(text).split())


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def values_of(written: Any) -> Values:
    """Takes a decoded JSON object. Raises ValueError for anything else, and for nested values."""
    if not isinstance(written, dict):
        raise ValueError('the attributes must be an object, such as {"Brand": "Acme"}.')
    values = {}
    for name, given in written.items():
        parts = list(given) if isinstance(given, list | tuple) else [given]
        if any(isinstance(part, dict | list) for part in parts):
            raise ValueError(f"the value of '{name}' is nested. It may be text, a number or a list of those.")
        texts = (" ".join(str(part).split()) for part in parts if part is not None)
        if kept := list({value_key(text): text for text in texts if value_key(text) not in NO_VALUE}.values()):
            values[" ".join(str(name).split())] = kept
    return values


class Attributes(Format):
    def __init__(self, labels: Sequence[str], by_category: Mapping[str, Sequence[str]], fields: Sequence[str]) -> None:
        """`fields` are those that the prompt shows."""
        super().__init__(labels)
        self._by_category = {value_key(category): tuple(names) for category, names in by_category.items()}
        self._spelt = {value_key(label): label for label in labels}
        self._sources = [name for name in fields if name != "category"]

    def allowed(self, fields: Fields) -> tuple[str, ...]:
        return self._by_category.get(value_key(flat_text(fields.get("category", ""))), self.labels)

    def source_text(self, fields: Fields) -> str:
        """Gives the text from which values are taken."""
        return " | ".join(flat_text(fields.get(name, "")) for name in self._sources)

    def render(self, fields: Fields, target: Values) -> str:
        """Attributes follow their values' order in the text, which is the easiest to copy in."""
        text = value_key(self.source_text(fields))
        names = sorted(target, key=lambda name: (text.find(value_key(target[name][0])) % (len(text) + 1), name))
        return _json({name: target[name] if len(target[name]) > 1 else target[name][0] for name in names})

    def parse(self, fields: Fields, output: str) -> Parsed:
        fenced = FENCE.fullmatch(output.strip())
        try:
            values = values_of(json.loads(fenced[1] if fenced else output))
        except (ValueError, RecursionError):
            return Parsed({}, False)
        return Parsed({self._spelt.get(value_key(name), name): listed for name, listed in values.items()}, True)

    def guide(self, fields: Fields) -> str:
        return choices_line("The attributes to look for", self.allowed(fields))

    def restricted(self, fields: Fields, prediction: Values) -> Values:
        allowed = self.allowed(fields)
        return {name: values for name, values in prediction.items() if name in allowed}

    def _words(self, fields: Fields) -> tuple[str, list[tuple[int, int]]]:
        text = self.source_text(fields)
        return text, [word.span() for word in WORD.finditer(text)][:MAX_SOURCE_WORDS]

    def _unused_spans(self, fields: Fields, used: Sequence[str]) -> list[str]:
        """Gives the runs of words that no earlier value has taken, as JSON strings."""
        text, words = self._words(fields)
        spans = [
            (first, last, _json(text[words[first][0] : words[last][1]]))
            for first in range(len(words))
            for last in range(first, min(first + MAX_VALUE_WORDS, len(words)))
        ]
        for value in used:
            start, end, _ = next(span for span in spans if span[2] == value)
            spans = [span for span in spans if span[1] < start or span[0] > end]
        return list(dict.fromkeys(value for _, _, value in spans))

    def continuations(self, fields: Fields, written: Sequence[str]) -> tuple[str, ...]:
        """The pieces are names and values by turns. Each value ends with the comma or the brace after it."""
        if written and written[-1].endswith("}"):
            return ()
        taken = {json.loads(piece[1:-1]) for piece in written[::2]}
        names = [name for name in self.allowed(fields) if name not in taken]
        used = [piece[1:-1] for piece in written[1::2]]
        values = self._unused_spans(fields, used)
        if not written:
            return ("{}", *(f"{{{_json(name)}:" for name in names if values))
        if len(written) % 2 == 0:
            return tuple(f" {_json(name)}:" for name in names)
        last = tuple(f" {value}}}" for value in values)
        if not names or len(taken) == MAX_PAIRS:
            return last
        # A comma promises another pair, so it may follow only a value that leaves a word over.
        _, words = self._words(fields)
        left = len(words) - sum(len(WORD.findall(json.loads(value))) for value in used)
        return (*last, *(f" {value}," for value in values if len(WORD.findall(json.loads(value))) < left))

    def longest(self, fields: Fields, size: Callable[[tuple[str, ...], bool], int]) -> int:
        text, words = self._words(fields)
        allowed = self.allowed(fields)
        pairs = min(len(allowed), len(words), MAX_PAIRS)
        # A word may take more tokens at the start of a value than within the text.
        pair_size = size(tuple(f' {_json(name)}: "a b c",' for name in allowed), False)
        return pairs * pair_size + size((_json(text[: words[-1][1] if words else 0]),), False) + 2
