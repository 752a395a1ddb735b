"""From examples to the rows of tokens that an encoder reads."""

from collections.abc import Sequence
from typing import Any

from datamodules.examples import Example
from datamodules.text import flat_text
from lit_modules.classic.schema import Schema, Sides
from lit_modules.classic.spans import spans_of
from lit_modules.encoders.forward import Row
from lit_modules.engine.encode import LONGEST_TOKEN, text_tokenizer


class RowTokenizer:
    """Gives the fields' text without the prompt's wording, as a cross-encoder met it in pretraining."""

    def __init__(self, schema: Schema, tokenizer: Any, max_length: int) -> None:
        sides = Sides.of(schema.fields)
        self.segment_fields = [sides.left, sides.right] if sides else [schema.fields]
        self.spans = spans_of(schema)
        self._max_length = max_length
        self._tokenizer = text_tokenizer(tokenizer)
        self._tokenizer.enable_truncation(max_length)

    def segments(self, example: Example) -> list[str]:
        """Gives the one or two texts that the encoder is shown."""
        if self.spans:
            return list(filter(None, [" ".join(self.spans.words(example)), self.spans.context(example)]))
        values = [[flat_text(example.fields.get(name, "")) for name in names] for names in self.segment_fields]
        return ["; ".join(filter(None, texts))[: self._max_length * LONGEST_TOKEN] for texts in values]

    def __call__(self, examples: Sequence[Example]) -> list[Row]:
        if self.spans:
            return [self._tagged(self.spans.words(example), self.spans.context(example)) for example in examples]
        texts = [tuple(texts) if len(texts) > 1 else texts[0] for texts in map(self.segments, examples)]
        encodings = self._tokenizer.encode_batch_fast(texts)
        return [Row(encoding.ids, encoding.type_ids, cut=bool(encoding.overflowing)) for encoding in encodings]

    def probe(self) -> list[Row]:
        """Gives rows of unequal length, on which to check a faster pass against the stock one."""
        texts = [("red kettle", "Steel kettle with a red lid, 1.7 l"), ("lamp", "Desk lamp")]
        if self.spans:
            return [self._tagged(second.split(), first) for first, second in texts]
        return [Row(encoding.ids, encoding.type_ids) for encoding in self._tokenizer.encode_batch_fast(texts)]

    def _tagged(self, words: list[str], context: str) -> Row:
        # Byte-level tokenizers know a word by the space before it.
        spaced = [f" {word}" for word in words[: self._max_length]]
        encoding = self._tokenizer.encode(spaced, [f" {context}"] if context else None, is_pretokenized=True)
        starts: list[int] = []
        for position, (word, segment) in enumerate(zip(encoding.word_ids, encoding.sequence_ids, strict=True)):
            if segment == 0 and word is not None:
                # A word that has no token, such as an invisible character, is read at the next word.
                starts += [position] * (word + 1 - len(starts))
        return Row(encoding.ids, encoding.type_ids, starts or [0], bool(encoding.overflowing))
