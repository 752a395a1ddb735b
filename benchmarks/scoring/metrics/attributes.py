"""F1 over pairs of an attribute and a value."""

from typing import Any

import numpy as np

from benchmarks.scoring.metrics.base import Metric
from benchmarks.scoring.metrics.labels import ByClass
from datamodules.formats.attributes import Values, value_key
from datamodules.samples import Sample
from datamodules.settings import TaskSettings
from datamodules.text import flat_text

OTHER = "(other)"


def _pairs(values: Values) -> set[tuple[str, str]]:
    return {(name, value_key(value)) for name, listed in values.items() for value in listed}


class PairF1(ByClass):
    """A value must be exact but for letter case and spacing. An attribute that the task lacks is a wrong pair."""

    formats = ("attributes",)

    def classes(self) -> list[str]:
        return [*self.labels, OTHER]

    def counts(self, sample: Sample) -> np.ndarray:
        predicted = _pairs(sample["prediction"])
        true = _pairs(sample["target"])
        cells = np.zeros((3, len(self.places)))
        for row, pairs in enumerate((predicted & true, predicted, true)):
            for name, _ in pairs:
                cells[row, self.places.get(name, -1)] += 1
        return cells.ravel()

    def details(self, totals: np.ndarray) -> dict[str, Any]:
        details = super().details(totals)
        if not totals.reshape(3, -1)[:, -1].any():
            del details["by_class"][OTHER]
        return details


class InventedValues(Metric):
    """Gives the share of the predicted values that are neither true nor anywhere in the input."""

    names = ("invented_values",)
    formats = ("attributes",)
    higher_is_better = False

    def __init__(self, task: TaskSettings) -> None:
        super().__init__(task)
        self.fields = task.prompt.fields

    def counts(self, sample: Sample) -> list[float]:
        text = value_key(" ".join(flat_text(sample["inputs"][name]) for name in self.fields))
        predicted = _pairs(sample["prediction"])
        return [sum(value not in text for _, value in predicted - _pairs(sample["target"])), len(predicted)]

    def details(self, totals: np.ndarray) -> dict[str, int]:
        return {"invented_values": int(totals[0])}
