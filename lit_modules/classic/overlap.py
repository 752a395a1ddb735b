"""How much two texts have in common, as numbers. What cannot be told, as of an empty field, is NaN."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from datamodules.text import WORD
from lit_modules.classic.tfidf import Terms

NUMBER = re.compile(r"\d+(?:\.\d+)?")
AMOUNT = re.compile(r"[^\w\s]?\s?(\d{1,15}(?:[.,]\d{1,9})?)\s?(?:[^\w\s]|[a-z]{0,3})")
"""A whole field that is a price or a measure."""
MIN_CODE_LENGTH = 4


class Spelling(NamedTuple):
    """The parts of a text that must agree letter for letter."""

    squeezed: str
    """Its letters and digits alone, since `WH-1000` is also written `WH1000` and `WH 1000`."""
    codes: list[str]
    """The squeezed words that hold a digit and are long enough to name a model."""
    numbers: set[str]
    amount: float

    @classmethod
    def of(cls, text: str) -> "Spelling":
        numbered = [_squeezed(word) for word in text.split() if not word.isalpha() and NUMBER.search(word)]
        amount = AMOUNT.fullmatch(text)
        return cls(
            _squeezed(text),
            [word for word in numbered if len(word) >= MIN_CODE_LENGTH],
            set(NUMBER.findall(text)),
            float(amount[1].replace(",", ".")) if amount else math.nan,
        )

    @classmethod
    def joined(cls, parts: Sequence["Spelling"]) -> "Spelling":
        """Joins a record's fields. Its amounts are left out, since two shops' prices for one product differ."""
        texts = [part for part in parts if math.isnan(part.amount) or not part.numbers.isdisjoint(part.codes)]
        return cls(
            " ".join(part.squeezed for part in parts),
            [code for part in texts for code in part.codes],
            {number for part in texts for number in part.numbers},
            math.nan,
        )


def _squeezed(text: str) -> str:
    return "".join(WORD.findall(text))


class Column(NamedTuple):
    """One field of many examples, or several fields joined."""

    tfidf: Terms
    spellings: list[Spelling]


def overlap(left: Column, right: Column, whole_left: Column, whole_right: Column) -> np.ndarray:
    """Gives a row of features per example. What one field lacks is also looked for in the `whole` of its side."""
    by_terms = [
        *_term_overlap(left.tfidf.words, right.tfidf.words),
        *_term_overlap(left.tfidf.characters, right.tfidf.characters),
        left.tfidf.bigrams.multiply(right.tfidf.bigrams).sum(1),
    ]
    features = np.column_stack(by_terms).astype(np.float32)
    lengths = np.column_stack([np.diff(column.tfidf.words.indptr) for column in (left, right)])
    features[(lengths == 0).any(1)] = np.nan
    by_spelling = [
        [*_found_in(first, second, all_second), *_found_in(second, first, all_first), _gap(first.amount, second.amount)]
        for first, second, all_first, all_second in zip(
            left.spellings, right.spellings, whole_left.spellings, whole_right.spellings, strict=True
        )
    ]
    return np.hstack([features, np.log1p(lengths), by_spelling], dtype=np.float32)


def _term_overlap(left: csr_array, right: csr_array) -> list[np.ndarray]:
    """Gives the cosine, and for each side the weight that the other covers and the heaviest term that it lacks."""
    features = [left.multiply(right).sum(1)]
    for side, other in ((left, right), (right, left)):
        covered = side.multiply(other.sign())
        features += [covered.power(2).sum(1), (side - covered).max(1).toarray()]
    return features


def _found_in(field: Spelling, other: Spelling, whole_other: Spelling) -> list[float]:
    found = [len(code) for code in field.codes if code in whole_other.squeezed]
    return [
        field.squeezed in whole_other.squeezed if field.squeezed else math.nan,
        len(found) / len(field.codes) if field.codes else math.nan,
        math.log1p(max(found, default=0)),
        math.log1p(len(field.codes) - len(found)),
        len(field.numbers & other.numbers) / len(field.numbers) if field.numbers else math.nan,
        math.log1p(len(field.numbers - whole_other.numbers)),
    ]


def _gap(first: float, second: float) -> float:
    """Gives the relative difference of two amounts."""
    return abs(first - second) / ((first + second) or 1)
