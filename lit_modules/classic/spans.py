"""Tags and attributes as spans of words, which is how a tagger learns and gives them."""

from collections.abc import Sequence

import regex

from datamodules.examples import Example
from datamodules.formats.attributes import Attributes
from datamodules.formats.tags import OUTSIDE, Tags
from datamodules.text import TOKEN, flat_text, visible
from lit_modules.answer import Answer
from lit_modules.classic.crf import Span, tag_numbers
from lit_modules.classic.schema import Schema

PIECE = regex.compile(rf"{TOKEN.pattern}|\S", regex.V1)
"""A word or a sign. An attribute's value may end before a comma or a bracket that no space sets apart."""


class TagSpans:
    def __init__(self, schema: Schema) -> None:
        self.kinds = schema.labels
        self.tags = Tags(self.kinds).tags
        self._numbers = {kind: number for number, kind in enumerate(self.kinds)}
        self._context_fields = schema.fields[1:]

    def words(self, example: Example) -> list[str]:
        return example.fields["tokens"]

    def context(self, example: Example) -> str:
        """Gives the text that is read beside the words, but not tagged."""
        return " ".join(flat_text(example.fields.get(name, "")) for name in self._context_fields).strip()

    def spans(self, example: Example) -> list[Span]:
        """Reads the target as conlleval does: an `I-` that goes on with nothing begins a span."""
        spans: list[Span] = []
        for word, tag in enumerate(example.target):
            if tag == OUTSIDE:
                continue
            kind = self._numbers[tag[2:]]
            if tag.startswith("I-") and spans and spans[-1].kind == kind and spans[-1].end == word:
                spans[-1] = spans[-1]._replace(end=word + 1)
            else:
                spans.append(Span(kind, word, word + 1))
        return spans

    def tag_numbers(self, example: Example, length: int) -> list[int]:
        """Gives the true tags of the first `length` words."""
        return tag_numbers(self.spans(example), max(length, len(self.words(example))))[:length]

    def answer(self, example: Example, spans: Sequence[Span]) -> Answer:
        return Answer(example, [self.tags[number] for number in tag_numbers(spans, len(self.words(example)))])


class AttributeSpans(TagSpans):
    """A value is a span of the title. One that the title does not hold can be neither learnt nor given."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        fields = schema.fields
        self._format = Attributes(schema.labels, schema.by_category, fields)
        self._field = "title" if "title" in fields else fields[0]
        self._context_fields = [name for name in fields if name != self._field]

    def words(self, example: Example) -> list[str]:
        return PIECE.findall(flat_text(example.fields[self._field]))

    def spans(self, example: Example) -> list[Span]:
        words = list(map(visible, self.words(example)))
        values = [
            (list(map(visible, PIECE.findall(value))), self._numbers[name])
            for name, listed in example.target.items()
            for value in listed
            if name in self._numbers
        ]
        spans: list[Span] = []
        # Long values go first, so that `red` does not take the place of `Red Wing`.
        for pieces, kind in sorted(values, key=lambda value: -len(value[0])):
            places = (Span(kind, start, start + len(pieces)) for start in range(len(words)))
            matches = (span for span in places if pieces and words[span.start : span.end] == pieces)
            if span := next((span for span in matches if not any(map(span.overlaps, spans))), None):
                spans.append(span)
        return spans

    def answer(self, example: Example, spans: Sequence[Span]) -> Answer:
        title = flat_text(example.fields[self._field])
        pieces = list(PIECE.finditer(title))
        values: dict[str, list[str]] = {}
        for kind, start, end in spans if pieces else ():
            value = title[pieces[start].start() : pieces[end - 1].end()]
            listed = values.setdefault(self.kinds[kind], [])
            if visible(value) not in map(visible, listed):
                listed.append(value)
        return Answer(example, self._format.restricted(example.fields, values))


def spans_of(schema: Schema) -> TagSpans | None:
    """Gives None for a task whose answer is not made of spans."""
    reader = {"tags": TagSpans, "attributes": AttributeSpans}.get(schema.kind)
    return reader(schema) if reader else None
