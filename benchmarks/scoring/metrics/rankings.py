"""Metrics of chosen and ranked items."""

import numpy as np

from benchmarks.scoring.metrics.base import Metric
from datamodules.samples import Sample

CUTS = (1, 5, 10, 20)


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
