"""From examples to the features of a linear model or of trees, a bounded shard at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from datamodules.examples import Example
from datamodules.text import flat_text, visible
from lit_modules.classic.overlap import Column, Spelling, overlap
from lit_modules.classic.schema import Sides
from lit_modules.classic.tfidf import BUCKETS, Terms, inverse_frequencies, weighted

MAX_FIELD_CHARACTERS = 2_000
MAX_SHARD_CHARACTERS = 3_000_000
MAX_SHARD_ROWS = 50_000


def field_text(example: Example, name: str) -> str:
    return flat_text(example.fields.get(name, ""))[:MAX_FIELD_CHARACTERS]


def shards(examples: Iterable[Example], fields: Sequence[str]) -> Iterator[list[Example]]:
    """Gives runs of examples whose features fit in a few hundred megabytes."""
    shard: list[Example] = []
    characters = 0
    for example in examples:
        shard.append(example)
        characters += sum(len(field_text(example, name)) for name in fields)
        if len(shard) == MAX_SHARD_ROWS or characters >= MAX_SHARD_CHARACTERS:
            yield shard
            shard = []
            characters = 0
    if shard:
        yield shard


class Features(NamedTuple):
    terms: sparse.csr_array
    """TF-IDF, in rows of length 1."""
    overlap: np.ndarray
    """What the two sides have in common. It has no columns unless there are two sides."""

    def take(self, rows: np.ndarray) -> "Features":
        return Features(self.terms[rows], self.overlap[rows])


class TextFeatures:
    """The first examples that it is given fix the weights of the terms."""

    def __init__(self, fields: Sequence[str], sides: Sides | None) -> None:
        self.fields = fields
        self.sides = sides
        self.idf: np.ndarray | None = None

    def state(self) -> dict[str, np.ndarray]:
        """Most buckets hold no term and share the highest weight, so only the others are listed."""
        assert self.idf is not None
        highest = self.idf.max()
        listed = np.flatnonzero(self.idf < highest)
        return {"idf.highest": np.array([highest]), "idf.buckets": listed, "idf.values": self.idf.take(listed)}

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        self.idf = np.full((len(Terms._fields), BUCKETS), state["idf.highest"][0])
        self.idf.put(state["idf.buckets"], state["idf.values"])

    def __call__(self, examples: Sequence[Example]) -> Features:
        texts = {name: [visible(field_text(example, name)) for example in examples] for name in self.fields}
        counts = {name: Terms.counted(column) for name, column in texts.items()}
        if self.idf is None:
            self.idf = inverse_frequencies(Terms.summed(list(counts.values())))
        tfidf = {name: weighted(terms, self.idf) for name, terms in counts.items()}
        # Each field is normalised before the sum, so that a long description does not drown the title.
        blocks = list(Terms.summed(list(tfidf.values())))
        if not self.sides:
            return Features(_unit_rows(blocks), np.zeros((len(examples), 0), np.float32))

        columns = {name: Column(tfidf[name], list(map(Spelling.of, texts[name]))) for name in self.fields}
        wholes = []
        for names in (self.sides.left, self.sides.right):
            spellings = zip(*(columns[name].spellings for name in names), strict=True)
            terms = weighted(Terms.summed([counts[name] for name in names]), self.idf)
            wholes.append(Column(terms, list(map(Spelling.joined, spellings))))
        left, right = wholes
        pairs = [(columns[first], columns[second]) for first, second in self.sides.pairs]
        if len(self.sides.left) + len(self.sides.right) > 2 or not pairs:
            pairs.append((left, right))
        dense = np.hstack([overlap(first, second, left, right) for first, second in pairs])
        return Features(_unit_rows([*map(normalize, blocks), *_contrast(left.tfidf.words, right.tfidf.words)]), dense)


def _contrast(left: sparse.csr_array, right: sparse.csr_array) -> list[sparse.csr_array]:
    """Gives the words on both sides, and those on one side only. Thus a model can learn that a colour must agree."""
    shared = left.sign().multiply(right.sign())
    return [normalize(block) for block in (shared, left.sign() + right.sign() - 2 * shared)]


def _unit_rows(blocks: Sequence[sparse.csr_array]) -> sparse.csr_array:
    return normalize(sparse.hstack(blocks, format="csr"), copy=False)
