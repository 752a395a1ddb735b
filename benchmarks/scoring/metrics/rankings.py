"""Metrics of chosen and ranked items."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from benchmarks.scoring.metrics.base import Metric
from datamodules.samples import Sample
from datamodules.settings import TaskSettings

CUTS = (1, 5, 10, 20)
ESCI_GAINS = {"Exact": 1, "Substitute": 0.1, "Complement": 0.01, "Irrelevant": 0}


class HitRate(Metric):
    """Counts all questions, so an invalid answer is a miss."""

    names = ("hit_rate",)
    formats = ("choice",)

    def value(self, sample: Sample) -> float:
        return sample["prediction"] == sample["target"]


class TargetRank(Metric):
    """With one target, recall is whether it is ranked high enough, and NDCG is its discount there."""

    names = tuple(f"{name}@{cut}" for name in ("recall", "ndcg") for cut in CUTS)
    formats = ("ranking",)

    def counts(self, sample: Sample) -> list[float]:
        rank = sample["prediction"].index(sample["target"]) + 1 if sample["target"] in sample["prediction"] else np.inf
        found = [rank <= cut for cut in CUTS]
        return [*found, *(hit / np.log2(rank + 1) for hit in found), 1]


class QueryNdcg(Metric):
    """Tells how well the judgements order each query's products, by their expected gain. Ties share their places."""

    names = ("ndcg@10",)

    @classmethod
    def suits(cls, task: TaskSettings) -> bool:
        return task.format.kind == "label" and set(task.format.labels) == ESCI_GAINS.keys()

    def group_counts(self, samples: Sequence[Sample]) -> np.ndarray:
        """A group may hold several queries, such as those that differ only in punctuation."""
        by_query = defaultdict(list)
        for sample in samples:
            by_query[sample["inputs"].get("query")].append(sample)
        return np.sum([self._query_counts(products) for products in by_query.values()], axis=0)

    def _expected(self, sample: Sample) -> float:
        if not sample["valid"] or sample["decoding"] == "free" or not sample["scores"]:
            return ESCI_GAINS.get(sample["prediction"], 0)
        return float(softmax(list(sample["scores"].values())) @ [ESCI_GAINS[label] for label in sample["scores"]])

    def _query_counts(self, samples: Sequence[Sample]) -> list[float]:
        gains = np.array([ESCI_GAINS[sample["target"]] for sample in samples], dtype=float)
        if len(samples) < 2 or not gains.any():  # There is nothing to put in order.
            return [0, 0]
        scores = [-self._expected(sample) for sample in samples]
        _, ties, sizes = np.unique(scores, return_inverse=True, return_counts=True)
        discounts = 1 / np.log2(np.arange(2, min(len(gains), 10) + 2))
        found = np.repeat(np.bincount(ties, gains) / sizes, sizes)
        return [found[:10] @ discounts / (np.sort(gains)[::-1][:10] @ discounts), 1]
