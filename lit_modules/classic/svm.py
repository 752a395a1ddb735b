"""Linear support vector machines with sparse weights, whose cost grows with the rows and hardly with the labels."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC, LinearSVR

FEW_LABELS = 30
"""Up to so many labels, each is trained against every row. More labels share the same amount of work."""
HARD_NEGATIVES = 25
"""Among many labels, a row is a negative for so many whose centroids are nearest to it."""
MIN_RANDOM_NEGATIVES = 200
CENTROID_TERMS = 500
MAX_WEIGHTS = 20_000_000
MIN_WEIGHT = 1e-3
UNSEEN_SCORE = -10.0
"""The score of a label that no training row has."""
SOLVER: dict[str, Any] = {"dual": True, "tol": 0.5, "max_iter": 12}
"""More passes, or a tighter tolerance, cost several times as much and move no score on validation."""


@dataclass
class LinearModel:
    """It has a score for each label, or one score for a grade."""

    weights: sparse.csr_array
    """A row per score."""
    biases: np.ndarray
    support: np.ndarray
    """How many training rows stand behind each score."""

    def averaged_with(self, other: "LinearModel") -> "LinearModel":
        """Gives the mean of two shards' models. For each label, a model counts by its rows of that label."""
        support = self.support + other.support
        share = (other.support / np.maximum(support, 1)).astype(np.float32)
        weights = sparse.diags_array(1 - share) @ self.weights + sparse.diags_array(share) @ other.weights
        biases = (1 - share) * self.biases + share * other.biases
        return LinearModel(_largest(weights.tocsr(), MAX_WEIGHTS // len(support)), biases, support)

    @cached_property
    def _by_term(self) -> sparse.csr_array:
        return self.weights.T.tocsr()

    def scores(self, features: sparse.csr_array) -> np.ndarray:
        return (features @ self._by_term).toarray() + self.biases

    def state(self) -> dict[str, np.ndarray]:
        return {
            "weights.data": self.weights.data,
            "weights.indices": self.weights.indices,
            "weights.indptr": self.weights.indptr,
            "weights.shape": np.array(self.weights.shape),
            "biases": self.biases,
            "support": self.support,
        }

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> "LinearModel":
        parts = (state["weights.data"], state["weights.indices"], state["weights.indptr"])
        weights = sparse.csr_array(parts, tuple(state["weights.shape"]))
        # The product would read memory out of bounds if the file were damaged.
        weights.check_format(full_check=True)
        return cls(weights, state["biases"], state["support"])


def fit_labels(features: sparse.csr_array, targets: np.ndarray, labels: int, seed: int) -> LinearModel:
    """Fits each label against the rest. `targets` are label numbers below `labels`."""
    columns, compact = _used_columns(features)
    support = np.bincount(targets, minlength=labels)
    biases = np.full(labels, UNSEEN_SCORE, np.float32)
    rows = [sparse.csr_array((1, features.shape[1]), dtype=np.float32)] * labels
    # Among many labels most are rare, and without this weighting they would hardly ever win.
    machine = LinearSVC(class_weight="balanced" if labels > FEW_LABELS else None, random_state=seed, **SOLVER)
    for label, chosen in _training_rows(compact, targets, labels, seed):
        is_label = targets[chosen] == label
        if is_label.all() or not len(columns):
            biases[label] = 2 * is_label.mean() - 1
        elif labels == 2 and label == 1:
            rows[1] = -rows[0]
            biases[1] = -biases[0]
        else:
            _fit(machine, compact[chosen], is_label)
            rows[label] = _weight_row(machine.coef_[0], columns, features.shape[1], MAX_WEIGHTS // labels)
            biases[label] = machine.intercept_[0]
    return LinearModel(sparse.vstack(rows, format="csr"), biases, support)


def fit_grades(features: sparse.csr_array, targets: np.ndarray, seed: int) -> LinearModel:
    """Fits a ridge regression."""
    columns, compact = _used_columns(features)
    weights = sparse.csr_array((1, features.shape[1]), dtype=np.float32)
    bias = targets.mean()
    if len(columns) and (spread := targets.std()):
        # The solver's tolerance is absolute, so it is given grades of one scale.
        machine = LinearSVR(loss="squared_epsilon_insensitive", random_state=seed, **SOLVER)
        _fit(machine, compact, (targets - bias) / spread)
        weights = _weight_row(machine.coef_, columns, features.shape[1], MAX_WEIGHTS) * np.float32(spread)
        bias += machine.intercept_[0] * spread
    return LinearModel(weights, np.array([bias], np.float32), np.array([len(targets)]))


def _fit(machine: Any, features: sparse.csr_array, targets: np.ndarray) -> None:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        machine.fit(features, targets)


def _used_columns(features: sparse.csr_array) -> tuple[np.ndarray, sparse.csr_array]:
    """Drops the hash buckets that no row fills, since the solver's weights are dense."""
    places = np.zeros(features.shape[1], np.int32)
    places[features.indices] = 1
    columns = np.flatnonzero(places)
    places[columns] = np.arange(len(columns))
    parts = (features.data, places[features.indices], features.indptr.astype(np.int32))
    return columns, sparse.csr_array(parts, (features.shape[0], len(columns)))


def _training_rows(
    features: sparse.csr_array, targets: np.ndarray, labels: int, seed: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Gives each label that has rows, with the rows to train it on."""
    count = len(targets)
    # With wider types, the products below would first copy all the features.
    numbers = np.arange(count, dtype=np.int32)
    if labels <= FEW_LABELS:
        yield from ((label, numbers) for label in np.unique(targets))
        return
    members = sparse.csr_array((np.ones(count, np.float32), (targets.astype(np.int32), numbers)), (labels, count))
    centroids = _largest(members @ features, CENTROID_TERMS)
    by_term = (normalize(centroids) if centroids.nnz else centroids).T.tocsr()
    nearest = [
        np.argpartition(-(features[start : start + 256] @ by_term).toarray(), HARD_NEGATIVES)[:, :HARD_NEGATIVES].copy()
        for start in range(0, count, 256)
    ]
    places = (np.concatenate(nearest).ravel(), numbers.repeat(HARD_NEGATIVES))
    near = members + sparse.csr_array((np.ones(count * HARD_NEGATIVES), places), (labels, count))
    random = np.random.default_rng(seed)
    size = min(count, max(MIN_RANDOM_NEGATIVES, FEW_LABELS * count // labels))
    for label in np.unique(targets):
        hard = near.indices[near.indptr[label] : near.indptr[label + 1]]
        yield label, np.union1d(hard, random.choice(count, size, replace=False))


def _weight_row(weights: np.ndarray, columns: np.ndarray, width: int, most: int) -> sparse.csr_array:
    kept = np.flatnonzero(np.abs(weights) > MIN_WEIGHT)
    parts = (weights[kept].astype(np.float32), columns[kept].astype(np.int32), np.array([0, len(kept)], np.int32))
    return _largest(sparse.csr_array(parts, (1, width)), most)


def _largest(matrix: sparse.csr_array, most: int) -> sparse.csr_array:
    """Keeps the `most` entries of each row that are farthest from 0."""
    for row in np.flatnonzero(np.diff(matrix.indptr) > most):
        values = matrix.data[matrix.indptr[row] : matrix.indptr[row + 1]]
        values[np.argpartition(np.abs(values), -most)[:-most]] = 0
    matrix.eliminate_zeros()
    return matrix.copy()  # Without a copy, the removed entries would keep their memory.
