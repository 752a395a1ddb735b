"""Signals: measures of how well a candidate suits the given items."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csc_array, csr_array

from lit_modules.recommenders.graphs import strongest

SIMILAR_BASKETS = 100
DENSE_SHARE = 0.05
Weights = Sequence[csr_array]
"""Each way of weighting the given items, as a row per question and a column per item."""


class Pairs(NamedTuple):
    """The candidates of several questions, one question after another."""

    items: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, candidates: Sequence[np.ndarray]) -> "Pairs":
        return cls(np.concatenate(candidates), np.cumsum([0, *map(len, candidates)]))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def questions(self) -> np.ndarray:
        """The number of each pair's question."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


class Signal(Protocol):
    def of_pairs(self, weights: Weights, pairs: Pairs) -> np.ndarray:
        """Gives a row per pair, and a column per way of weighting."""


def _for_look_up(matrix: csr_array) -> np.ndarray | csc_array:
    """A product's rows are unsorted. Filling or transposing it is quicker than sorting them."""
    return matrix.toarray() if matrix.nnz > DENSE_SHARE * math.prod(matrix.shape) else matrix.tocsc()


class Graph(NamedTuple):
    """The weight of the edges from the given items to the candidate. Its square root tames the few heavy ones."""

    edges: csr_array

    def of_pairs(self, weights: Weights, pairs: Pairs) -> np.ndarray:
        reached = [_for_look_up(view @ self.edges)[pairs.questions, pairs.items] for view in weights]
        return np.sqrt(np.stack(reached, axis=1))

    def add_to(self, scores: np.ndarray, weights: Weights, coefficients: np.ndarray) -> None:
        """Adds a linear model's term to the scores, which have a column for every item."""
        for view, coefficient in zip(weights, coefficients, strict=True):
            reached = view @ self.edges
            rows = np.repeat(np.arange(len(scores)), np.diff(reached.indptr))
            scores[rows, reached.indices] += coefficient * np.sqrt(reached.data)


class SimilarBaskets(NamedTuple):
    """The votes of the baskets that are most like the given items. One that holds several of them counts far more."""

    baskets: csr_array
    by_item: csr_array

    def of_pairs(self, weights: Weights, pairs: Pairs) -> np.ndarray:
        votes = [strongest(view @ self.by_item, SIMILAR_BASKETS).power(3) for view in weights]
        return Graph(self.baskets).of_pairs(votes, pairs)


class Terms(NamedTuple):
    """The dot product of sparse rows, such as the cosine of titles by TF-IDF."""

    rows: csr_array

    def of_pairs(self, weights: Weights, pairs: Pairs) -> np.ndarray:
        # With a copy of the terms for each question, one matrix-vector product serves all pairs.
        offered = self.rows[pairs.items]
        width = self.rows.shape[1]
        columns = offered.indices + np.repeat(pairs.questions * width, np.diff(offered.indptr))
        spread = csr_array((offered.data, columns, offered.indptr), shape=(len(pairs.items), len(pairs.sizes) * width))
        return np.stack([spread @ (view @ self.rows).toarray().ravel() for view in weights], axis=1)

    def add_to(self, scores: np.ndarray, weights: Weights, coefficients: np.ndarray) -> None:
        """Adds a linear model's term to the scores, which have a column for every item."""
        mixed = sum(view * coefficient for view, coefficient in zip(weights, coefficients, strict=True))
        queries = (mixed @ self.rows).T.toarray(order="C")
        scores += (self.rows @ queries).T


class Vectors(NamedTuple):
    """The dot product of the given items' vectors with the candidate's."""

    given: np.ndarray
    offered: np.ndarray

    def of_pairs(self, weights: Weights, pairs: Pairs) -> np.ndarray:
        queries = np.stack([view @ self.given for view in weights], axis=2)
        bounds = zip(queries, pairwise(pairs.starts), strict=True)
        return np.concatenate([self.offered[pairs.items[start:stop]] @ query for query, (start, stop) in bounds])
