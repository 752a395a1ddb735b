"""Samples, summed by group in one pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from benchmarks.scoring.extras import ExtraMetric, Row
from benchmarks.scoring.metrics import Measure, Sample
from benchmarks.scoring.statistics import estimates
from datamodules.hashing import draw
from datamodules.settings import TaskSettings

Key = tuple[str, str, str | None]
"""A task, a system and a decoding."""
SUMMED = ("prompt_tokens", "output_tokens", "prompt_cut", "hit_limit")


def key_of(record: Mapping[str, Any]) -> Key:
    return record["task"], record["system"], record["decoding"]


class Tally:
    def __init__(self, settings: TaskSettings) -> None:
        self.settings, self.measure = settings, Measure(settings)
        self.n, self.sums = 0, Counter[str]()
        self.examples = 0
        """A hash of the examples and their targets, whatever their order."""
        self._groups: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(self.measure.size))
        self._open: list[Sample] = []
        """The group being read. A run writes each group's samples together."""
        self._rows: list[Row] = []

    def add(self, sample: Sample) -> None:
        self.n += 1
        self.sums.update({name: sample.get(name, 0) for name in SUMMED})
        self.examples += draw(repr([sample[name] for name in ("id", "group", "inputs", "target")]), 0)
        if self._open and self._open[0]["group"] != sample["group"]:
            self._close_group()
        self._open.append(sample)
        if self.settings.extra_metrics:
            self._rows.append((sample["group"], sample["prediction"], sample["target"]))

    def _close_group(self) -> None:
        if self._open:
            self._groups[self._open[0]["group"]] += self.measure.counts(self._open)
            self._open = []

    @property
    def counts(self) -> np.ndarray:
        self._close_group()
        return np.stack([self._groups[group] for group in sorted(self._groups)])

    def scores(self) -> dict[str, Any]:
        counts = self.counts
        metrics = estimates(counts, self.measure.values)
        for name in self.settings.extra_metrics:
            metrics |= ExtraMetric(name, self.settings.format.labels).estimates(self._rows)
        return {
            "n": self.n,
            "groups": len(counts),
            "metrics": metrics,
            "prompts_cut": self.sums["prompt_cut"],
            "outputs_at_limit": self.sums["hit_limit"],
            **self.measure.details(counts.sum(0)),
        }


def tally(samples: Iterable[Sample], tasks: Mapping[str, TaskSettings]) -> dict[Key, Tally]:
    tallies: dict[Key, Tally] = {}
    for sample in samples:
        if (key := key_of(sample)) not in tallies:
            tallies[key] = Tally(tasks[sample["task"]])
        tallies[key].add(sample)
    return tallies
