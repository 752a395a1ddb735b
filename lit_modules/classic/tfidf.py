"""TF-IDF over hashed terms, so that there is no vocabulary to build or to store."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.feature_extraction import FeatureHasher
from sklearn.preprocessing import normalize

from datamodules.text import tokens

BUCKETS = 2**20
CHARACTER_WIDTHS = (3, 4)


def hashed(rows: object, buckets: int = BUCKETS) -> csr_array:
    """Counts the terms of each of `rows`, which is an iterable of iterables of strings."""
    hasher = FeatureHasher(buckets, input_type="string", dtype=np.float32, alternate_sign=False)
    return csr_array(hasher.transform(rows))


def character_grams(word: str) -> list[str]:
    """Gives the word's runs of characters. A space marks its beginning and its end."""
    padded = f" {word} "
    return [padded[start : start + width] for width in CHARACTER_WIDTHS for start in range(len(padded) - width + 1)]


class Terms(NamedTuple):
    """Three views of some texts, each with a row per text and a column per hashed term."""

    words: csr_array
    bigrams: csr_array
    characters: csr_array

    @classmethod
    def counted(cls, texts: Sequence[str]) -> "Terms":
        words = list(map(tokens, texts))
        return cls(hashed(words), hashed(map(" ".join, pairwise(row)) for row in words), _character_counts(texts))

    @classmethod
    def summed(cls, parts: Sequence["Terms"]) -> "Terms":
        return cls(*(sum(views[1:], views[0]) for views in zip(*parts, strict=True)))


def _character_counts(texts: Sequence[str]) -> csr_array:
    """Most words repeat, so each is cut up once, and a matrix product hands its pieces to the texts that hold it."""
    rows = [text.split() for text in texts]
    numbers, words = pd.factorize(np.array([*chain.from_iterable(rows), ""], dtype=object))
    ends = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    holds = csr_array((np.ones(ends[-1], np.float32), numbers[:-1].astype(np.int32), ends), (len(rows), len(words)))
    counts = holds @ hashed(map(character_grams, words))
    counts.sort_indices()
    return counts


def inverse_frequencies(documents: Terms) -> np.ndarray:
    """Gives a row per view, smoothed as in scikit-learn."""
    frequencies = np.stack([np.bincount(view.indices, minlength=BUCKETS) for view in documents])
    return (np.log((1 + documents.words.shape[0]) / (1 + frequencies)) + 1).astype(np.float32)


def weighted(counts: Terms, idf: np.ndarray) -> Terms:
    """Gives TF-IDF with logarithmic counts, in rows of length 1."""
    views = []
    for view, weights in zip(counts, idf, strict=True):
        values = (1 + np.log(view.data)) * weights[view.indices]
        views.append(normalize(csr_array((values, view.indices, view.indptr), view.shape), copy=False))
    return Terms(*views)
