"""A linear model of labels or grades, on TF-IDF and overlap features."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from datamodules.examples import Example
from datamodules.hashing import stable_hash
from datamodules.text import plain_words
from lit_modules.answer import Answer
from lit_modules.classic import svm
from lit_modules.classic.features import Features, TextFeatures, shards
from lit_modules.classic.schema import Schema, Sides
from lit_modules.classic.targets import LabelTargets, targets_of

TERM_SCALES = (1.0, 0.3, 0.05)
"""Shrinking the terms regularises them: words that tell a category well are mostly noise in a judgement."""
SHARPNESS = 6.0
"""What turns a margin into a logit, unless held-out rows say otherwise."""
MAX_BLOCK_TERMS = 40_000_000
MAX_PILOT_ROWS = 10_000
MIN_HELD_OUT_ROWS = 30
FOLDS = 5


class Block(NamedTuple):
    """Training rows that are in memory together."""

    features: Features
    numbers: np.ndarray
    folds: np.ndarray
    """A group lies in one fold."""


def _drained(parts: list[Block]) -> Block:
    """Joins the parts and empties their list, which frees their memory before the fit."""
    features, numbers, folds = zip(*parts, strict=True)
    parts.clear()
    terms = sparse.vstack([part.terms for part in features], format="csr")
    overlap = np.concatenate([part.overlap for part in features])
    return Block(Features(terms, overlap), np.concatenate(numbers), np.concatenate(folds))


class LinearScorer:
    """It learns from training rows alone, so it is the same model as a method and as a floor."""

    model: svm.LinearModel

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.targets = targets_of(schema)
        self.has_few_labels = self.targets.outputs <= svm.FEW_LABELS
        self.features = TextFeatures(schema.fields, Sides.of(schema.fields) if self.has_few_labels else None)
        self.term_scale = TERM_SCALES[0]
        self.sharpness = SHARPNESS if isinstance(self.targets, LabelTargets) else 1.0

    def fit(self, examples: Iterable[Example], seed: int) -> None:
        """Averages a model per block of rows, so memory is bounded and time is linear in the rows."""
        if not self.has_few_labels:
            examples = chain(self._label_names(), examples)
        for number, (features, numbers, folds) in enumerate(self._blocks(examples, seed)):
            if number == 0:
                self.fit_first_block(features, numbers, folds, seed)
            else:
                self.model = self.model.averaged_with(self._fitted(self._matrix(features), numbers, seed))

    def _label_names(self) -> Iterator[Example]:
        """Gives each label's name as a row of that label, so that a category without rows can still be given."""
        for label in self.schema.labels:
            yield Example("", "", label, {self.schema.fields[0]: plain_words(label)}, [], label)

    def _blocks(self, examples: Iterable[Example], seed: int) -> Iterator[Block]:
        """A rare label loses much if its rows are parted, so among many labels a block is several shards."""
        parts: list[Block] = []
        for shard in shards(examples, self.features.fields):
            parts.append(self.block(shard, seed))
            if self.has_few_labels or sum(part.features.terms.nnz for part in parts) >= MAX_BLOCK_TERMS:
                yield _drained(parts)
        if parts:
            yield _drained(parts)

    def block(self, examples: Sequence[Example], seed: int) -> Block:
        folds = np.array([stable_hash(f"fold/{example.group}", seed) % FOLDS for example in examples])
        return Block(self.features(examples), self.targets.numbers(examples), folds)

    def fit_first_block(self, features: Features, numbers: np.ndarray, folds: np.ndarray, seed: int) -> None:
        known = np.ma.masked_invalid(features.overlap)
        self.means = known.mean(0).filled(0).astype(np.float32)
        # Together, the overlap features get the length that the terms have.
        self.spreads = (known.std(0).filled(1).clip(min=0.05) * np.sqrt(known.shape[1])).astype(np.float32)
        if self.has_few_labels:
            pilot = np.arange(min(len(numbers), MAX_PILOT_ROWS))
            self._choose_scales(features.take(pilot), numbers[pilot], folds[pilot] == 0, seed)
        self.model = self._fitted(self._matrix(features), numbers, seed)

    def _matrix(self, features: Features, term_scale: float | None = None) -> sparse.csr_array:
        if not self.has_few_labels:
            return features.terms
        terms = features.terms * np.float32(term_scale or self.term_scale)
        standard = np.nan_to_num((features.overlap - self.means) / self.spreads)
        return sparse.hstack([terms, sparse.csr_array(standard)], format="csr")

    def _fitted(self, matrix: sparse.csr_array, numbers: np.ndarray, seed: int) -> svm.LinearModel:
        if isinstance(self.targets, LabelTargets):
            return svm.fit_labels(matrix, numbers, self.targets.outputs, seed)
        return svm.fit_grades(matrix, numbers, seed)

    def _choose_scales(self, features: Features, numbers: np.ndarray, held_out: np.ndarray, seed: int) -> None:
        """Chooses the terms' scale and the sharpness by the loss on the rows `held_out`."""
        if min(held_out.sum(), (~held_out).sum()) < MIN_HELD_OUT_ROWS:
            return
        trials = []
        true = numbers[held_out]
        for scale in TERM_SCALES:
            matrix = self._matrix(features, scale)
            model = self._fitted(matrix[~held_out], numbers[~held_out], seed)
            scores = model.scores(matrix[held_out])
            if not isinstance(self.targets, LabelTargets):
                trials.append((np.mean((scores[:, 0] - true) ** 2), scale, 1.0))
            # A label that the other rows lack says nothing of the scale, and would flatten every score.
            elif (seen := model.support[true] > 0).any():
                best = minimize_scalar(_log_loss, bounds=(0.1, 10), args=(scores[seen], true[seen]))
                trials.append((best.fun, scale, best.x))
        if trials:
            _, self.term_scale, self.sharpness = min(trials)

    def scores(self, features: Features) -> np.ndarray:
        return self.model.scores(self._matrix(features))

    def out_of_fold(self, features: Features, numbers: np.ndarray, folds: np.ndarray, seed: int) -> np.ndarray:
        """Gives each row's scores by a model that has not seen its fold."""
        matrix = self._matrix(features)
        scores = np.full((len(numbers), self.targets.outputs), np.nan, np.float32)
        for held_out in (folds == fold for fold in np.unique(folds)):
            if not held_out.all():
                scores[held_out] = self._fitted(matrix[~held_out], numbers[~held_out], seed).scores(matrix[held_out])
        return scores

    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        return self.targets.answers(examples, self.scores(self.features(examples)) * np.float32(self.sharpness))

    def state(self) -> dict[str, np.ndarray]:
        return {
            **self.features.state(),
            "means": self.means,
            "spreads": self.spreads,
            "scales": np.array([self.term_scale, self.sharpness]),
            **self.model.state(),
        }

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        self.features.load_state(state)
        self.means = state["means"]
        self.spreads = state["spreads"]
        self.term_scale, self.sharpness = state["scales"].tolist()
        self.model = svm.LinearModel.from_state(state)


def _log_loss(sharpness: float, scores: np.ndarray, numbers: np.ndarray) -> float:
    return -np.take_along_axis(log_softmax(sharpness * scores, axis=1), numbers[:, None], 1).mean()
