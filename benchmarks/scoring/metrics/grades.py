"""How well a system orders each query's products. Products with equal scores share their places."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from benchmarks.scoring.metrics.base import Metric
from datamodules.samples import Sample
from datamodules.settings import TaskSettings

CUT = 10


def _ties(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives each product's run of equal scores, best first, and each run's size."""
    _, runs, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    return runs, sizes


def _ranks(scores: np.ndarray) -> np.ndarray:
    runs, sizes = _ties(scores)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[runs]


class QueryMetric(Metric):
    """Is a mean over the queries that have something to put in order."""

    def __init__(self, task: TaskSettings) -> None:
        super().__init__(task)
        self.gains = task.label_gains

    @classmethod
    def suits(cls, task: TaskSettings) -> bool:
        return task.format.kind == "grade" or bool(task.label_gains)

    def of_query(self, gains: np.ndarray, scores: np.ndarray) -> float | None:
        raise NotImplementedError

    def _gain(self, sample: Sample) -> float:
        return self.gains[sample["target"]] if self.gains else sample["target"]

    def _score(self, sample: Sample) -> float:
        """A label stands for its gain, and scores of labels for the expected gain."""
        if "score" in sample:
            return -np.inf if sample["score"] is None else sample["score"]
        if not self.gains:
            return sample["prediction"] if sample["valid"] else -np.inf
        if not sample["valid"] or sample["decoding"] == "free" or not sample["scores"]:
            return self.gains.get(sample["prediction"], 0)
        return float(softmax(list(sample["scores"].values())) @ [self.gains[label] for label in sample["scores"]])

    def group_counts(self, samples: Sequence[Sample]) -> list[float]:
        """A group may hold several queries, such as those that differ only in punctuation."""
        by_query = defaultdict(list)
        for sample in samples:
            by_query[sample["inputs"].get("query")].append(sample)
        values = []
        for products in by_query.values():
            gains = np.array(list(map(self._gain, products)), dtype=float)
            scores = np.array(list(map(self._score, products)), dtype=float)
            if len(products) > 1 and (value := self.of_query(gains, scores)) is not None:
                values.append(value)
        return [sum(values), len(values)]


class QueryNdcg(QueryMetric):
    names = (f"ndcg@{CUT}",)

    def of_query(self, gains: np.ndarray, scores: np.ndarray) -> float | None:
        if not gains.any():
            return None
        runs, sizes = _ties(scores)
        discounts = 1 / np.log2(np.arange(2, min(len(gains), CUT) + 2))
        found = np.repeat(np.bincount(runs, gains) / sizes, sizes)
        return found[:CUT] @ discounts / (np.sort(gains)[::-1][:CUT] @ discounts)


class Spearman(QueryMetric):
    names = ("spearman",)
    bounds = (-1, 1)

    def of_query(self, gains: np.ndarray, scores: np.ndarray) -> float | None:
        """A system that gives all products one score gets 0."""
        if gains.min() == gains.max():
            return None
        return float(np.corrcoef(_ranks(gains), _ranks(scores))[0, 1]) if scores.min() < scores.max() else 0


class ReciprocalRank(QueryMetric):
    names = ("mrr",)

    def of_query(self, gains: np.ndarray, scores: np.ndarray) -> float | None:
        """Looks for the first product with the query's best grade, and takes the mean over the orders of a tie."""
        if gains.min() == gains.max():
            return None
        runs, sizes = _ties(scores)
        best_runs = runs[gains == gains.max()]
        run = best_runs.min()
        hits = (best_runs == run).sum()
        places = np.arange(sizes[run] - hits + 1)
        chance_here = hits / (sizes[run] - places)
        none_before = np.cumprod([1, *(1 - chance_here[:-1])])
        return float(none_before * chance_here @ (1 / (sizes[:run].sum() + places + 1)))
