"""All of a task's metrics, over one vector of counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.scoring.metrics import find_metric, headline_of
from benchmarks.scoring.metrics.base import Metric, Values
from benchmarks.scoring.metrics.grades import QueryNdcg
from benchmarks.scoring.metrics.labels import LevelAccuracy
from benchmarks.scoring.metrics.texts import Copying, Repetition
from datamodules.samples import Sample
from datamodules.settings import TaskSettings


class Measure:
    def __init__(self, task: TaskSettings, whole_groups: bool = False) -> None:
        """Graded labels also get their ranking metric, but only for `whole_groups`, since thinning inflates it."""
        ranking = QueryNdcg.names if whole_groups and QueryNdcg.suits(task) else ()
        levels = LevelAccuracy.names_for(task)
        habits = (*Repetition.names, *Copying.names) if Repetition.suits(task) else ()
        found = [find_metric(entry, task) for entry in (*task.metrics, *ranking, *levels, *habits, "valid_ratio")]
        self.bounds = {name: kind.bounds for kind, names in found for name in names}
        self.names = list(self.bounds)
        self.headline, self.sign = headline_of(task)
        self.metrics = [kind(task) for kind in dict.fromkeys(kind for kind, _ in found)]
        self._ends = np.cumsum([metric.size for metric in self.metrics])
        self.size = int(self._ends[-1])

    def counts(self, samples: Sequence[Sample]) -> np.ndarray:
        """Gives the counts of one whole group."""
        return np.concatenate([metric.group_counts(samples) for metric in self.metrics], dtype=float)

    def _parts(self, totals: np.ndarray) -> list[tuple[Metric, np.ndarray]]:
        return list(zip(self.metrics, np.split(totals, self._ends[:-1], axis=-1), strict=True))

    def values(self, totals: np.ndarray) -> Values:
        values = {name: value for metric, part in self._parts(totals) for name, value in metric.values(part).items()}
        return {name: values[name] for name in self.names}

    def details(self, totals: np.ndarray) -> dict[str, Any]:
        return {name: value for metric, part in self._parts(totals) for name, value in metric.details(part).items()}
