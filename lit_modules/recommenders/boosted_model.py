"""Boosted trees that rank candidates. Against the whole catalogue, they rerank the linear model's shortlist."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import lightgbm
import numpy as np

from lit_modules.recommenders.evidence import Columns, blocks
from lit_modules.recommenders.pair_features import PairFeatures
from lit_modules.recommenders.questions import Question
from lit_modules.recommenders.ranking import log_softmax, target_flags

SHORTLIST = 100
MAX_NEGATIVES = 30
"""Of a longer list of candidates, a training question keeps a sample."""
PATIENCE = 50
UNVALIDATED_TREES = 200
MIN_VALIDATION_QUESTIONS = 50


def stacked(columns: Columns) -> np.ndarray:
    return np.stack(list(columns.values()), axis=1, dtype=np.float32)


class Table(NamedTuple):
    """Questions with known answers, as a row of features per candidate."""

    features: np.ndarray
    is_target: np.ndarray
    offsets: np.ndarray
    """For each row, the logarithm of how many candidates it stands for."""
    sizes: np.ndarray
    """For each question, its number of rows."""
    baskets: np.ndarray
    """For each question, its basket."""

    @classmethod
    def joined(cls, tables: Iterable["Table"]) -> "Table":
        return cls(*map(np.concatenate, zip(*tables, strict=True)))

    def of_questions(self, wanted: np.ndarray) -> "Table":
        rows = np.repeat(wanted, self.sizes)
        return Table(
            self.features[rows], self.is_target[rows], self.offsets[rows], self.sizes[wanted], self.baskets[wanted]
        )

    def log_shares(self, scores: np.ndarray) -> np.ndarray:
        return log_softmax(scores + self.offsets, np.append(0, self.sizes.cumsum()))


def tables(features: PairFeatures, questions: Sequence[Question], random: np.random.Generator) -> Iterator[Table]:
    """A question whose target misses the shortlist has nothing to teach the trees, and is left out."""
    shortlisted = features.linear.shortlisted(features.evidence, questions, SHORTLIST)
    for block in blocks([question for question in shortlisted if question.target in question.candidates]):
        is_target = target_flags(block)
        sizes = np.array([len(question.candidates) for question in block])
        chances = np.where(is_target, 1, np.repeat(np.minimum(1, MAX_NEGATIVES / sizes), sizes))
        kept = random.random(len(chances)) < chances
        yield Table(
            stacked(features.columns(block))[kept],
            is_target[kept],
            -np.log(chances[kept]),
            np.add.reduceat(kept, sizes.cumsum() - sizes),
            np.array([question.basket for question in block]),
        )


def grow_trees(train: Table, validation: Table | None, names: list[str], rounds: int, options: dict[str, Any]) -> Any:
    """Minimises the cross-entropy of a softmax over each question, until it no longer falls on validation."""

    def objective(scores: np.ndarray, _: lightgbm.Dataset) -> tuple[np.ndarray, np.ndarray]:
        shares = np.exp(train.log_shares(scores))
        return shares - train.is_target, shares * (1 - shares) + 1e-9

    def loss(scores: np.ndarray, _: lightgbm.Dataset) -> tuple[str, float, bool]:
        assert validation
        return "loss", -validation.log_shares(scores)[validation.is_target].mean(), False

    parameters = {
        "objective": objective,
        "metric": "none",
        "feature_fraction": 0.3,
        "extra_trees": True,
        "min_data_in_leaf": 40,
        "lambda_l2": 10,
        "max_bin": 63,
        "feature_pre_filter": False,
        "force_col_wise": True,
        "deterministic": True,
        "verbosity": -1,
        **options,
    }
    data = lightgbm.Dataset(train.features, train.is_target, feature_name=names)
    if validation is None:
        return lightgbm.train(parameters, data, rounds)
    held_out = data.create_valid(validation.features, validation.is_target)
    stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
    return lightgbm.train(parameters, data, rounds, [held_out], feval=loss, callbacks=[stopping])
