"""What titles and training baskets say about a candidate. None of it needs a pretrained model."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array, eye_array

from datamodules.catalogue import Catalogue, title_key
from lit_modules.recommenders import graphs
from lit_modules.recommenders.purchases import Purchases
from lit_modules.recommenders.questions import DECAY, Question, context_weights
from lit_modules.recommenders.signals import Graph, Pairs, Signal, Terms

MAX_NGRAMS = 2**15
BLOCK_QUESTIONS = 128
Columns = dict[str, np.ndarray]
"""By the name of a feature, its value for each pair of a question and a candidate."""


def blocks(questions: Sequence[Question], size: int = BLOCK_QUESTIONS) -> Iterator[Sequence[Question]]:
    return (questions[start : start + size] for start in range(0, len(questions), size))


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


def signal_columns(signals: Mapping[str, Signal], weights: dict[str, csr_array], pairs: Pairs) -> Columns:
    columns = {}
    for name, signal in signals.items():
        values = signal.of_pairs(list(weights.values()), pairs)
        columns |= {f"{name}/{view}": column for view, column in zip(weights, values.T, strict=True)}
    return columns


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
            "co_occurrence": Graph(self.co_occurrence),
        }
        self.priors: Columns = {"count": np.log1p(self.counts), "unseen": (self.counts == 0).astype(np.float32)}
        """Features of the candidate alone, with a value per item."""
        if catalogue.histories:
            self.transitions = graphs.transitions(purchases, item_count)
            self.signals["follows"] = Graph(self.transitions)
            self.signals["precedes"] = Graph(self.transitions.T.tocsr())
            recent = np.bincount(purchases.items, DECAY**purchases.ages, item_count)
            self.priors["recent_count"] = np.log1p(recent, dtype=np.float32)
        if catalogue.repeats:
            self.signals["bought_before"] = Graph(eye_array(item_count, dtype=np.float32, format="csr"))
            first_purchases = np.unique(purchases.baskets * item_count + purchases.items)
            self.priors["buyers"] = np.log1p(np.bincount(first_purchases % item_count, minlength=item_count))

    def columns(self, questions: Sequence[Question]) -> Columns:
        pairs = Pairs.of([question.candidates for question in questions])
        columns = signal_columns(self.signals, context_weights(self.catalogue, questions), pairs)
        return columns | {name: values[pairs.items] for name, values in self.priors.items()}
