"""Questions as arrays of item numbers, and the folds that hide their answers from the baskets."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from datamodules.catalogue import Catalogue
from datamodules.examples import Example
from datamodules.purchases import Purchases
from lit_modules.recommenders.graphs import DECAY, scaled_rows

HIDDEN_SHARE = 0.1
"""A fold hides about this share of the purchases at most, so that training sees nearly the baskets that a test sees."""
Views = dict[str, csr_array]
"""By name, a way of weighting the given items: a row per question, and a column per item."""


@dataclass(frozen=True, eq=False)
class Question:
    context: np.ndarray
    ages: np.ndarray
    """For each given item, how many orders came after the last one that held it."""
    counts: np.ndarray
    """For each given item, how many orders held it."""
    candidates: np.ndarray
    targets: np.ndarray
    """The right answers, if any are known. A training question about an order may have all of its items."""
    target_weight: float
    basket: int
    """The training basket of the same bundle or user, or else -1."""
    later_share: float
    """The share of the training orders that came after it. A held-out question has 0."""

    @classmethod
    def of(cls, catalogue: Catalogue, example: Example) -> "Question":
        fields = example.fields
        context = np.array(catalogue.rows(fields["context_ids"]))
        ages = np.zeros_like(context)
        if catalogue.histories:  # Where a question does not tell its orders apart, each has the usual size.
            ages = np.arange(len(context))[::-1] // catalogue.purchases.order_size
        return cls(
            context,
            np.array(fields.get("context_ages", ages)),
            np.array(fields.get("context_counts", np.ones_like(context))),
            np.array(catalogue.rows(fields["candidate_ids"]), dtype=int),
            np.array(catalogue.rows([] if example.target is None else [example.target]), dtype=int),
            1,
            catalogue.basket_numbers.get(example.group, -1),
            fields.get("later_share", 0),
        )

    @property
    def order_count(self) -> int:
        """A lower bound, since only an item's last order is known."""
        return int((self.ages + self.counts).max())

    @property
    def labels(self) -> np.ndarray:
        """For each candidate, its weight as a right answer."""
        return self.target_weight * (self.candidates[:, None] == self.targets).any(1)


def questions_of(catalogue: Catalogue, examples: Iterable[Example]) -> list[Question]:
    return [Question.of(catalogue, example) for example in examples]


def about_whole_orders(purchases: Purchases, questions: Sequence[Question]) -> list[Question]:
    """Joins a customer's training questions into one about all items of the order, which teaches more for less."""
    asked = Counter(question.basket for question in questions)
    joined = []
    for basket, question in {question.basket: question for question in questions}.items():
        history = purchases.of_basket(basket)
        targets = history.items[history.ages == 0]
        joined.append(replace(question, targets=targets, target_weight=asked[basket] / len(targets)))
    return joined


def _by_item(catalogue: Catalogue, questions: Sequence[Question], weigh: Callable[[Question], np.ndarray]) -> csr_array:
    starts = np.cumsum([0, *(len(question.context) for question in questions)])
    items = np.concatenate([question.context for question in questions])
    values = np.concatenate([weigh(question) for question in questions]).astype(np.float32)
    weights = csr_array((values, items, starts), shape=(len(questions), len(catalogue.ids)))
    weights.eliminate_zeros()
    return weights


def context_weights(catalogue: Catalogue, questions: Sequence[Question]) -> Views:
    """Gives the weights by which the given items are averaged."""
    views = {"all": _by_item(catalogue, questions, lambda question: question.counts)}
    if catalogue.histories:
        views["recent"] = _by_item(catalogue, questions, lambda question: DECAY**question.ages)
        views["last"] = _by_item(catalogue, questions, lambda question: question.ages == 0)
    return {name: scaled_rows(weights) for name, weights in views.items()}


def repeat_weights(catalogue: Catalogue, questions: Sequence[Question]) -> Views:
    """Gives how often and how lately each given item was bought."""
    measures: dict[str, Callable[[Question], np.ndarray]] = {
        "ever": lambda question: question.counts > 0,
        "times": lambda question: question.counts,
        "share_of_orders": lambda question: question.counts / (question.order_count + 1),
        "recent": lambda question: DECAY**question.ages,
    }
    return {name: _by_item(catalogue, questions, measure) for name, measure in measures.items()}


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
