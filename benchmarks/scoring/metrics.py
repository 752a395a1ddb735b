"""A metric is counts per sample and a function of their sum."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, ClassVar

import numpy as np
import regex
from scipy.special import softmax

from datamodules.errors import UserError, unknown
from datamodules.settings import TaskSettings
from datamodules.text import flat_text, tokens

Sample = Mapping[str, Any]
Values = dict[str, np.ndarray]


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, 1)


class Scorer(ABC):
    names: ClassVar[tuple[str, ...]]
    formats: ClassVar[tuple[str, ...]]
    higher_is_better: ClassVar[bool] = True

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = list(labels)
        self.size = len(self.names) + 1

    @abstractmethod
    def counts(self, sample: Sample) -> Sequence[float] | np.ndarray: ...

    def group_counts(self, samples: Sequence[Sample]) -> Sequence[float] | np.ndarray:
        return np.array([self.counts(sample) for sample in samples], dtype=float).sum(0)

    def values(self, totals: np.ndarray) -> Values:
        """Along the last axis. By default, the counts are a value per name and then a 1, and this is their mean."""
        return {name: _ratio(totals[..., place], totals[..., -1]) for place, name in enumerate(self.names)}

    def details(self, totals: np.ndarray) -> dict[str, Any]:
        return {}


class Validity(Scorer):
    names, formats = ("valid_ratio",), ("label", "tags", "text", "choice", "ranking")

    def counts(self, sample: Sample) -> list[float]:
        return [sample["valid"], 1]


def _by_class(labels: Sequence[str], right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> dict[str, Any]:
    columns = {
        "precision": _ratio(right, predicted),
        "recall": _ratio(right, true),
        "f1": _ratio(2 * right, predicted + true),
        "support": true.astype(int),
    }
    return {label: {name: column[row].item() for name, column in columns.items()} for row, label in enumerate(labels)}


class LabelF1(Scorer):
    """The counts are the right, predicted and true answers by label.

    An invalid answer is wrong and is no class of its own, so micro-F1 is the share of right answers.
    """

    names, formats = ("micro_f1", "macro_f1"), ("label",)

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(labels)
        self.size = 3 * len(labels)
        self._places = {label: place for place, label in enumerate(labels)}

    def counts(self, sample: Sample) -> np.ndarray:
        cells = np.zeros((3, len(self.labels)))
        true = self._places[sample["target"]]
        cells[2, true] = 1
        if sample["valid"]:
            cells[1, self._places[sample["prediction"]]] = 1
            cells[0, true] = sample["prediction"] == sample["target"]
        return cells.ravel()

    def values(self, totals: np.ndarray) -> Values:
        """A label that is neither true nor predicted has no F1, so macro-F1 leaves it out, as scikit-learn does."""
        right, predicted, true = np.split(totals, 3, axis=-1)
        return {
            "micro_f1": _ratio(right.sum(-1), true.sum(-1)),
            "macro_f1": _ratio(_ratio(2 * right, predicted + true).sum(-1), (predicted + true > 1e-9).sum(-1)),
        }

    def details(self, totals: np.ndarray) -> dict[str, Any]:
        return {"by_class": _by_class(self.labels, *totals.reshape(3, -1))}


def confusion(labels: Sequence[str], pairs: Counter[tuple[str, str | None]]) -> list[list[int]]:
    """Gives a row per true label, with a last column for invalid answers."""
    return [[pairs[true, predicted] for predicted in (*labels, None)] for true in labels]


class SpanF1(Scorer):
    """seqeval's default setting, which is conlleval's. The counts are right, predicted and true spans by type."""

    names, formats = ("f1", "precision", "recall"), ("tags",)

    def __init__(self, labels: Sequence[str]) -> None:
        from seqeval.metrics.sequence_labeling import get_entities

        super().__init__(labels)
        self.size, self._spans = 3 * len(labels), get_entities

    def counts(self, sample: Sample) -> np.ndarray:
        predicted, true = set(self._spans(sample["prediction"])), set(self._spans(sample["target"]))
        cells = np.zeros((3, len(self.labels)))
        for row, spans in enumerate((predicted & true, predicted, true)):
            for kind, _, _ in spans:
                cells[row, self.labels.index(kind)] += 1
        return cells.ravel()

    def values(self, totals: np.ndarray) -> Values:
        right, predicted, true = np.moveaxis(totals.reshape(*totals.shape[:-1], 3, -1).sum(-1), -1, 0)
        return {
            "f1": _ratio(2 * right, predicted + true),
            "precision": _ratio(right, predicted),
            "recall": _ratio(right, true),
        }

    def details(self, totals: np.ndarray) -> dict[str, Any]:
        return {"by_class": _by_class(self.labels, *totals.reshape(3, -1))}


class Rouge(Scorer):
    names, formats = ("rouge1", "rougeL"), ("text",)

    def __init__(self, labels: Sequence[str]) -> None:
        from rouge_score.rouge_scorer import RougeScorer

        super().__init__(labels)
        self._scorer = RougeScorer(list(self.names), tokenizer=self)

    def tokenize(self, text: str) -> list[str]:
        return tokens(text)

    def counts(self, sample: Sample) -> list[float]:
        scores = self._scorer.score(sample["target"], sample["prediction"])
        return [*(scores[name].fmeasure for name in self.names), 1]


class InventedNumbers(Scorer):
    """The share of outputs that state a number which no input field holds. Lower is better."""

    names, formats = ("invented_numbers",), ("text",)
    higher_is_better = False
    NUMBER = regex.compile(r"[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]+)?|[0-9]+(?:\.[0-9]+)?")

    def _numbers(self, text: str) -> set[Decimal]:
        return {Decimal(number.replace(",", "")) for number in self.NUMBER.findall(text)}

    def counts(self, sample: Sample) -> list[float]:
        given = " ".join(map(flat_text, sample["inputs"].values()))
        return [not self._numbers(sample["prediction"]) <= self._numbers(given), 1]


class HitRate(Scorer):
    """Over all questions, so an invalid answer is a miss."""

    names, formats = ("hit_rate",), ("choice",)

    def counts(self, sample: Sample) -> list[float]:
        return [sample["prediction"] == sample["target"], 1]


class TargetRank(Scorer):
    """With one target, recall is whether it is ranked high enough, and NDCG is its discount there."""

    CUTS = (1, 5, 10, 20)
    names, formats = tuple(map("{}@{}".format, ["recall"] * 4 + ["ndcg"] * 4, CUTS * 2)), ("ranking",)

    def counts(self, sample: Sample) -> list[float]:
        rank = sample["prediction"].index(sample["target"]) + 1 if sample["target"] in sample["prediction"] else np.inf
        found = [rank <= cut for cut in self.CUTS]
        return [*found, *(hit / np.log2(rank + 1) for hit in found), 1]


class QueryNdcg(Scorer):
    """How well the judgements order each query's products, by their expected gain. Ties share their places."""

    names, formats = ("ndcg@10",), ("label",)
    GAINS: ClassVar[dict[str, float]] = {"Exact": 1, "Substitute": 0.1, "Complement": 0.01, "Irrelevant": 0}

    def counts(self, sample: Sample) -> list[float]:
        return self._query_counts([sample])

    def _expected(self, sample: Sample) -> float:
        if not sample["valid"] or sample["decoding"] == "free" or not sample["scores"]:
            return self.GAINS.get(sample["prediction"], 0)
        return float(softmax(list(sample["scores"].values())) @ [self.GAINS[label] for label in sample["scores"]])

    def group_counts(self, samples: Sequence[Sample]) -> np.ndarray:
        """A group may hold several queries, such as those that differ only in punctuation."""
        by_query = defaultdict(list)
        for sample in samples:
            by_query[sample["inputs"].get("query")].append(sample)
        return np.sum([self._query_counts(products) for products in by_query.values()], axis=0)

    def _query_counts(self, samples: Sequence[Sample]) -> list[float]:
        gains = np.array([self.GAINS[sample["target"]] for sample in samples], dtype=float)
        if len(samples) < 2 or not gains.any():  # There is nothing to put in order.
            return [0, 0]
        _, ties, sizes = np.unique(
            [-self._expected(sample) for sample in samples], return_inverse=True, return_counts=True
        )
        discounts = 1 / np.log2(np.arange(2, min(len(gains), 10) + 2))
        found = np.repeat(np.bincount(ties, gains) / sizes, sizes)
        return [found[:10] @ discounts / (np.sort(gains)[::-1][:10] @ discounts), 1]


KINDS = (Validity, LabelF1, SpanF1, Rouge, InventedNumbers, HitRate, TargetRank)
SCORERS = {name: scorer for scorer in KINDS for name in scorer.names}


def direction(metric: str) -> int:
    """Gives 1 where more of the metric is better, and -1 where less is."""
    return 1 if SCORERS.get(metric, Scorer).higher_is_better else -1


class Measure:
    """All of a task's built-in metrics, over one vector of counts."""

    def __init__(self, settings: TaskSettings, whole_groups: bool = False) -> None:
        """Graded labels also get their ranking metric, but only for `whole_groups`, since thinning inflates it."""
        graded = set(settings.format.labels) == QueryNdcg.GAINS.keys()
        ranking = QueryNdcg.names if graded and whole_groups else ()
        self.names = list(dict.fromkeys([*settings.metrics, *ranking, "valid_ratio"]))
        scorers = SCORERS | ({"ndcg@10": QueryNdcg} if graded else {})
        for name in self.names:
            if name not in scorers:
                raise unknown("built-in metric (others go in extra_metrics)", name, scorers)
            if settings.format.kind not in scorers[name].formats:
                raise UserError(
                    f"'{name}' does not score answers of the kind {settings.format.kind}. Remove it from `metrics`."
                )
        self._scorers = [kind(settings.format.labels) for kind in dict.fromkeys(scorers[name] for name in self.names)]
        self._ends = np.cumsum([scorer.size for scorer in self._scorers])
        self.size = int(self._ends[-1])

    def counts(self, samples: Sequence[Sample]) -> np.ndarray:
        """Of one whole group."""
        return np.concatenate([scorer.group_counts(samples) for scorer in self._scorers], dtype=float)

    def _parts(self, totals: np.ndarray) -> list[tuple[Scorer, np.ndarray]]:
        return list(zip(self._scorers, np.split(totals, self._ends[:-1], axis=-1), strict=True))

    def values(self, totals: np.ndarray) -> Values:
        values = {name: value for scorer, part in self._parts(totals) for name, value in scorer.values(part).items()}
        return {name: values[name] for name in self.names}

    def details(self, totals: np.ndarray) -> dict[str, Any]:
        return {name: value for scorer, part in self._parts(totals) for name, value in scorer.details(part).items()}
