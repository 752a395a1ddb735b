"""Boosted trees that rank candidates. Against the whole catalogue, they rerank the linear model's shortlist."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from datamodules.errors import UserError
from lit_modules.recommenders.evidence import Columns, blocks
from lit_modules.recommenders.pair_features import PairFeatures
from lit_modules.recommenders.questions import Question
from lit_modules.recommenders.settings import SHORTLIST, TreeSettings
from lit_modules.recommenders.softmax import CandidateSoftmax

if TYPE_CHECKING:
    from lightgbm import Booster

NEGATIVES = 30
"""Of a longer list of candidates, a training question keeps about so many for each of its targets."""
PATIENCE = 50
MIN_VALIDATION_QUESTIONS = 50
UNVALIDATED_TREES = 150
"""Without enough validation questions to tell when to stop, so many trees are grown."""
LEAF_ROWS = 60


class Table(NamedTuple):
    """Questions with known answers, as a row of features per candidate."""

    features: np.ndarray
    labels: np.ndarray
    offsets: np.ndarray
    """For each row, the logarithm of how many candidates it stands for."""
    sizes: np.ndarray
    """For each question, its number of rows."""
    baskets: np.ndarray
    """For each question, its basket."""

    @classmethod
    def joined(cls, parts: Iterable["Table"], width: int) -> "Table":
        empty = cls(np.zeros((0, width), np.float32), np.zeros(0), np.zeros(0), np.zeros(0, int), np.zeros(0, int))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def of_questions(self, wanted: np.ndarray) -> "Table":
        rows = np.repeat(wanted, self.sizes)
        return Table(
            self.features[rows], self.labels[rows], self.offsets[rows], self.sizes[wanted], self.baskets[wanted]
        )

    def softmax(self) -> CandidateSoftmax:
        return CandidateSoftmax(self.labels, self.sizes, self.offsets)


def _matrix(columns: Columns, names: Iterable[str]) -> np.ndarray:
    return np.stack([columns[name] for name in names], dtype=np.float32).T


def tables(features: PairFeatures, questions: Sequence[Question], random: np.random.Generator) -> Iterator[Table]:
    """A question whose target misses the shortlist has nothing to teach the trees, and is left out."""
    listed = features.linear.shortlisted(features.evidence, questions, SHORTLIST)
    for block in blocks([question for question in listed if question.labels.any()]):
        labels = np.concatenate([question.labels for question in block])
        sizes = np.array([len(question.candidates) for question in block])
        wanted = NEGATIVES * np.array([len(question.targets) for question in block])
        chances = np.where(labels > 0, 1, np.repeat(np.minimum(1, wanted / sizes), sizes))
        kept = random.random(len(chances)) < chances
        columns = features.columns(block)
        yield Table(
            np.ascontiguousarray(_matrix(columns, columns)[kept]),
            labels[kept],
            -np.log(chances[kept]),
            np.add.reduceat(kept, sizes.cumsum() - sizes),
            np.array([question.basket for question in block]),
        )


def grow_trees(
    train: Table, validation: Table | None, names: list[str], settings: TreeSettings, seed: int
) -> "Booster":
    """Grows trees until the loss on validation no longer falls. Without `validation`, it grows them all."""
    import lightgbm

    if not len(train.sizes):  # One question with one candidate gives trees that score all candidates alike.
        train = Table(np.zeros((1, len(names)), np.float32), np.ones(1), np.zeros(1), np.ones(1, int), np.zeros(1, int))
    softmax = train.softmax()
    parameters = {
        "objective": lambda scores, _: softmax(scores)[1:],
        "metric": "none",
        "num_leaves": settings.leaves,
        "learning_rate": settings.learning_rate,
        "min_data_in_leaf": min(LEAF_ROWS, max(2, len(train.labels) // 50)),
        "feature_fraction": 0.3,
        "extra_trees": True,
        "lambda_l2": 10,
        "max_bin": 63,
        "feature_pre_filter": False,
        "force_col_wise": True,
        "deterministic": True,
        "seed": seed % 2**31,
        "num_threads": torch.get_num_threads(),
        "verbosity": -1,
    }
    data = lightgbm.Dataset(train.features, train.labels, feature_name=names)
    if validation is None:
        return lightgbm.train(parameters, data, settings.max_trees)
    if len(validation.sizes) < MIN_VALIDATION_QUESTIONS:
        return lightgbm.train(parameters, data, min(settings.max_trees, UNVALIDATED_TREES))
    held_out = validation.softmax()
    return lightgbm.train(
        parameters,
        data,
        settings.max_trees,
        [data.create_valid(validation.features, validation.labels)],
        feval=lambda scores, _: ("loss", held_out(scores)[0], False),
        callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
    )


def predicted(trees: "Booster", columns: Columns) -> np.ndarray:
    if missing := [name for name in trees.feature_name() if name not in columns]:
        raise UserError(
            f"The trees read the feature '{missing[0]}', which this data does not give. "
            "Use data of the kind that they were trained on, or train again."
        )
    features = np.ascontiguousarray(_matrix(columns, trees.feature_name()))
    return np.asarray(trees.predict(features, raw_score=True, num_threads=torch.get_num_threads()))
