"""Samples, summed by group in one pass."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from benchmarks.scoring.extras import ExtraMetric, Row
from benchmarks.scoring.measure import Measure
from benchmarks.scoring.statistics import estimates
from datamodules.hashing import stable_hash
from datamodules.samples import Result, Sample
from datamodules.settings import TaskSettings

Key = tuple[str, str, str | None]
"""A task, a system and a decoding."""
MAX_MATRIX_LABELS = 200
MAX_READABLE_LABELS = 20
SUMMED = ("prompt_tokens", "output_tokens", "prompt_cut", "hit_limit", "blocked")


def key_of(record: Sample | Result) -> Key:
    return record["task"], record["system"], record["decoding"]


class Tally:
    def __init__(self, settings: TaskSettings, whole_groups: bool) -> None:
        self.settings = settings
        self.measure = Measure(settings, whole_groups)
        self.n = 0
        self.sums = Counter[str]()
        self._targets = 0
        """A hash of the groups and their targets, whatever their order."""
        self._inputs = Counter[str]()
        """The same for each field that is not empty throughout."""
        self._groups = defaultdict[str, Counter[int]](Counter)
        """By group, its counts that are not zero. With many labels, nearly all are."""
        self._answers = Counter[tuple[str, str | None]]()
        self._open: list[Sample] = []
        """The group being read. A run writes each group's samples together."""
        self._rows: list[Row] = []

    def add(self, sample: Sample) -> None:
        self.n += 1
        self.sums.update({name: count for name, count in sample.items() if name in SUMMED and isinstance(count, int)})
        seed = stable_hash(repr([sample["group"], sample["target"]]), 0)
        self._targets += seed
        # Against the whole catalogue, a sample's candidates are the system's shortlist, and not the question's.
        chosen = ("candidates", "candidate_ids") if self.settings.candidates == "all" else ()
        inputs = {name: value for name, value in sample["inputs"].items() if value and name not in chosen}
        self._inputs.update({name: stable_hash(repr(value), seed) for name, value in inputs.items()})
        if self._open and self._open[0]["group"] != sample["group"]:
            self._close_group()
        self._open.append(sample)
        if self.settings.format.kind == "label":
            self._answers[sample["target"], sample["prediction"] if sample["valid"] else None] += 1
        if self.settings.extra_metrics:
            self._rows.append((sample["group"], sample["prediction"], sample["target"]))

    def pairs_with(self, other: "Tally") -> bool:
        """Tells whether both were asked about the same examples. Their prompts may show different fields."""
        shared = self._inputs.keys() & other._inputs.keys()
        return self._targets == other._targets and all(self._inputs[name] == other._inputs[name] for name in shared)

    def _close_group(self) -> None:
        if self._open:
            counts = self.measure.counts(self._open)
            places = np.flatnonzero(counts)
            self._groups[self._open[0]["group"]].update(
                dict(zip(places.tolist(), counts[places].tolist(), strict=True))
            )
            self._open = []

    @property
    def counts(self) -> csr_array:
        """A row per group."""
        self._close_group()
        rows = [self._groups[group] for group in sorted(self._groups)]
        values = [value for row in rows for value in row.values()]
        places = [place for row in rows for place in row]
        return csr_array((values, places, np.cumsum([0, *map(len, rows)])), shape=(len(rows), self.measure.size))

    def _confusion(self) -> dict[str, Any]:
        labels = self.settings.format.labels
        found: dict[str, Any] = {}
        if len(labels) <= MAX_MATRIX_LABELS:
            found["confusion"] = [[self._answers[true, given] for given in (*labels, None)] for true in labels]
        if len(labels) > MAX_READABLE_LABELS:
            mistakes = [(true, given, count) for (true, given), count in self._answers.items() if true != given]
            mistakes.sort(key=lambda row: (-row[2], str(row)))
            found["confused"] = list(map(list, mistakes[:MAX_READABLE_LABELS]))
        return found

    def scores(self) -> dict[str, Any]:
        counts = self.counts
        metrics = estimates(counts, self.measure.values, self.measure.bounds)
        for name in self.settings.extra_metrics:
            metrics |= ExtraMetric(name, self.settings.format.labels).estimates(self._rows)
        details = self.measure.details(counts.sum(0))
        if self._answers and details:
            details |= self._confusion()
        return {
            "n": self.n,
            "groups": counts.shape[0],
            "metrics": metrics,
            "prompts_cut": self.sums["prompt_cut"],
            "outputs_at_limit": self.sums["hit_limit"],
            "blocked": self.sums["blocked"],
            **details,
        }


def tally(samples: Iterable[Sample], tasks: Mapping[str, TaskSettings], whole: Collection[str]) -> dict[Key, Tally]:
    """`whole` names the tasks in whose samples no group is thinned."""
    tallies: dict[Key, Tally] = {}
    for sample in samples:
        if (key := key_of(sample)) not in tallies:
            tallies[key] = Tally(tasks[sample["task"]], sample["task"] in whole)
        tallies[key].add(sample)
    return tallies
