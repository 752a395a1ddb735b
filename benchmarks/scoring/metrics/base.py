"""A metric is counts per sample and a function of their sum."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from benchmarks.layers import validated
from datamodules.samples import Sample
from datamodules.section import Section
from datamodules.settings import TaskSettings

Values = dict[str, np.ndarray]


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, 1)


class Metric:
    """For a mean over samples, give `names` and `value`. For any other, give `size`, `counts` and `values`."""

    names: ClassVar[tuple[str, ...]]
    formats: ClassVar[tuple[str, ...] | None] = None
    """The kinds of answer that it scores, or None for all."""
    higher_is_better: ClassVar[bool] = True
    bounds: ClassVar[tuple[float, float]] = (0, 1)
    Settings: ClassVar[type[Section]] = Section

    def __init__(self, task: TaskSettings) -> None:
        name = type(self).__name__
        self.settings: Any = validated(self.Settings, task.options.get(name, {}), f"options.{name}.")
        self.labels = list(task.format.labels)
        self.size = len(self.names) + 1

    @classmethod
    def suits(cls, task: TaskSettings) -> bool:
        return cls.formats is None or task.format.kind in cls.formats

    def value(self, sample: Sample) -> float:
        raise NotImplementedError

    def counts(self, sample: Sample) -> Sequence[float] | np.ndarray:
        """Gives `size` numbers. By default they are a value for each name, and then a 1."""
        return [self.value(sample), 1]

    def group_counts(self, samples: Sequence[Sample]) -> Sequence[float] | np.ndarray:
        return np.array([self.counts(sample) for sample in samples], dtype=float).sum(0)

    def values(self, totals: np.ndarray) -> Values:
        """Reduces summed counts along their last axis. By default this gives each value's mean."""
        return {name: ratio(totals[..., place], totals[..., -1]) for place, name in enumerate(self.names)}

    def details(self, totals: np.ndarray) -> dict[str, Any]:
        """Gives further entries for the result, such as scores by label."""
        return {}


class Validity(Metric):
    names = ("valid_ratio",)

    def value(self, sample: Sample) -> float:
        return sample["valid"]
