"""What titles and training baskets say about a candidate. None of it needs a pretrained model."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from scipy.sparse import csr_array, eye_array

from datamodules.catalogue import Catalogue, title_key
from datamodules.purchases import Purchases
from lit_modules.recommenders import graphs
from lit_modules.recommenders.questions import Question, Views, context_weights, repeat_weights
from lit_modules.recommenders.signals import Graph, Pairs, Signal, Terms

MAX_NGRAMS = 2**15
TREND_SPANS = {"short_trend": 0.05, "long_trend": 0.25}
"""An order's weight in a trend falls by a factor of e for each such share of all orders that came after it."""
PERIODS = 50
BLOCK_QUESTIONS = 128
Row = TypeVar("Row")
Columns = dict[str, np.ndarray]
"""By the name of a feature, its value for each pair of a question and a candidate."""


def blocks(rows: Sequence[Row], size: int = BLOCK_QUESTIONS) -> Iterator[Sequence[Row]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


@lru_cache(maxsize=1)
def character_tfidf(catalogue: Catalogue) -> csr_array:
    """Gives a row of unit length per title, over the 3- and 4-grams of its words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(
        analyzer="char_wb",
        preprocessor=title_key,
        ngram_range=(3, 4),
        max_features=MAX_NGRAMS,
        sublinear_tf=True,
        dtype=np.float32,
    )
    # The extra title keeps the vocabulary from being empty.
    return csr_array(vectorizer.fit_transform([*catalogue.titles, "x"]))[:-1]


def trend(purchases: Purchases, item_count: int, span: float) -> np.ndarray:
    """Gives a row per period, latest first, with how well each item sold in the orders up to the end of that period."""
    periods = np.minimum(purchases.later_shares * PERIODS, PERIODS - 1).astype(int)
    sold = csr_array((np.ones(len(purchases)), (periods, purchases.items)), shape=(PERIODS, item_count))
    lags = np.arange(PERIODS) - np.arange(PERIODS + 1)[:, None]
    weights = (lags >= 0) * np.exp(-np.abs(lags) / PERIODS / span)
    # The earliest periods have little before them, so each is scaled to the weight of the latest.
    weights *= weights[0].sum() / np.maximum(weights.sum(1, keepdims=True), 1e-9)
    return np.log1p(weights @ sold, dtype=np.float32)


def periods_of(questions: Sequence[Question]) -> np.ndarray:
    """Gives the last period that had ended when each question was asked."""
    return np.ceil([question.later_share * PERIODS for question in questions]).astype(int)


def signal_columns(name: str, signal: Signal, views: Views, pairs: Pairs) -> Columns:
    values = signal.of_pairs(list(views.values()), pairs)
    return {f"{name}/{view}": column for view, column in zip(views, values.T, strict=True)}


class Evidence:
    """The features of the linear ranker, given some purchases."""

    def __init__(self, catalogue: Catalogue, purchases: Purchases) -> None:
        self.catalogue = catalogue
        item_count = len(catalogue.ids)
        self.co_occurrence = graphs.co_occurrence(purchases, item_count)
        self.counts = np.bincount(purchases.items, minlength=item_count).astype(np.float32)
        self.signals: dict[str, Graph | Terms] = {
            "words": Terms(catalogue.tfidf),
            "characters": Terms(character_tfidf(catalogue)),
        }
        self.priors: Columns = {}
        """Features of the candidate alone, with a value per item."""
        self.trends: Columns = {}
        """The same with a row per period."""
        if not catalogue.cold:  # Else training would lean on what no held-out item has.
            self.signals["co_occurrence"] = Graph(self.co_occurrence)
            self.priors["count"] = np.log1p(self.counts)
            self.priors["unseen"] = (self.counts == 0).astype(np.float32)
        if catalogue.histories:
            self.transitions = graphs.transitions(purchases, item_count)
            self.signals["follows"] = Graph(self.transitions)
            self.signals["precedes"] = Graph(self.transitions.T.tocsr())
            recent = np.bincount(purchases.items, graphs.DECAY**purchases.ages, item_count)
            self.priors["recent_count"] = np.log1p(recent, dtype=np.float32)
        if catalogue.repeats:
            self.trends = {name: trend(purchases, item_count, span) for name, span in TREND_SPANS.items()}
            first_purchases = np.unique(purchases.baskets * item_count + purchases.items)
            self.priors["buyers"] = np.log1p(np.bincount(first_purchases % item_count, minlength=item_count))

    def weighted(self, questions: Sequence[Question]) -> Iterator[tuple[str, Graph | Terms, Views]]:
        """Yields each signal by name, with the weights of the given items that it reads."""
        views = context_weights(self.catalogue, questions)
        for name, signal in self.signals.items():
            yield name, signal, views
        if self.catalogue.repeats:
            itself = Graph(eye_array(len(self.counts), dtype=np.float32, format="csr"))
            yield "bought_before", itself, repeat_weights(self.catalogue, questions)

    def columns(self, questions: Sequence[Question]) -> Columns:
        pairs = Pairs.of([question.candidates for question in questions])
        columns: Columns = {}
        for name, signal, views in self.weighted(questions):
            columns |= signal_columns(name, signal, views, pairs)
        periods = periods_of(questions)[pairs.questions]
        columns |= {name: table[periods, pairs.items] for name, table in self.trends.items()}
        return columns | {name: values[pairs.items] for name, values in self.priors.items()}
