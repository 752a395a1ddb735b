"""Questions as arrays of item numbers, and the folds that hide their answers from the baskets."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from datamodules.catalogue import Catalogue
from datamodules.examples import Example
from lit_modules.recommenders.purchases import Purchases

DECAY = 0.6
"""The weight of an order beside that of the next one."""
HIDDEN_SHARE = 0.1
"""A fold hides about this share of the purchases at most, so that training sees nearly the baskets that a test sees."""


@dataclass(frozen=True, eq=False)
class Question:
    context: np.ndarray
    ages: np.ndarray
    """For each given item, how many orders came after the last one that held it."""
    counts: np.ndarray
    """For each given item, how many orders held it."""
    candidates: np.ndarray
    target: int
    """It is -1 if unknown."""
    basket: int
    """The training basket of the same bundle or user, or else -1."""

    @classmethod
    def of(cls, catalogue: Catalogue, example: Example) -> "Question":
        fields = example.fields
        context = np.array(catalogue.rows(fields["context_ids"]))
        ages = np.arange(len(context))[::-1] if catalogue.histories else np.zeros_like(context)
        return cls(
            context,
            np.array(fields.get("context_ages", ages)),
            np.array(fields.get("context_counts", np.ones_like(context))),
            np.array(catalogue.rows(fields["candidate_ids"]), dtype=int),
            catalogue.numbers.get(example.target, -1),
            catalogue.basket_numbers.get(example.group, -1),
        )


def questions_of(catalogue: Catalogue, examples: Iterable[Example]) -> list[Question]:
    return [Question.of(catalogue, example) for example in examples]


def context_weights(catalogue: Catalogue, questions: Sequence[Question]) -> dict[str, csr_array]:
    """Gives each way of weighting the given items, as a row per question that sums to 1."""
    starts = np.cumsum([0, *(len(question.context) for question in questions)])
    items = np.concatenate([question.context for question in questions])
    ages = np.concatenate([question.ages for question in questions])
    views = {"all": np.concatenate([question.counts for question in questions])}
    if catalogue.histories:
        views["recent"] = DECAY**ages
        views["last"] = ages == 0
    weights = {}
    for name, values in views.items():
        totals = np.repeat(np.add.reduceat(values.astype(float), starts[:-1]), np.diff(starts))
        shares = (values / totals).astype(np.float32)
        weights[name] = csr_array((shares, items, starts), shape=(len(questions), len(catalogue.ids)), copy=True)
        weights[name].eliminate_zeros()
    return weights


def fold_numbers(questions: Sequence[Question], count: int) -> np.ndarray:
    """Deals the baskets to folds in turn, so that the questions of one basket stay together."""
    baskets = [question.basket for question in questions]
    return np.unique(baskets, return_inverse=True)[1] % count


def folds(
    purchases: Purchases, questions: Sequence[Question], max_folds: int
) -> Iterator[tuple[np.ndarray, Purchases]]:
    """Yields the places of some training questions, and the purchases without the orders that they ask about."""
    baskets = np.array([question.basket for question in questions])
    asked_share = 1 - len(purchases.before_last_order(baskets)) / max(1, len(purchases))
    numbers = fold_numbers(questions, min(max_folds, max(1, math.ceil(asked_share / HIDDEN_SHARE))))
    for number in np.unique(numbers):
        places = np.flatnonzero(numbers == number)
        yield places, purchases.before_last_order(baskets[places])
