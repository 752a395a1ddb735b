"""F1 of labels and of tagged spans. Their counts are the right, predicted and true answers by class."""

from typing import Any, ClassVar

import numpy as np

from benchmarks.scoring.metrics.base import Metric, Values, ratio
from datamodules.formats.label import LEVEL
from datamodules.samples import Sample
from datamodules.settings import TaskSettings

RIGHT, PREDICTED, TRUE = range(3)
MAX_LEVELS = 8


class ByClass(Metric):
    """Gives F1, precision and recall over all classes together, and a table by class."""

    names: ClassVar[tuple[str, ...]] = ("f1", "precision", "recall")

    def __init__(self, task: TaskSettings) -> None:
        super().__init__(task)
        self.places = {label: place for place, label in enumerate(self.classes())}
        self.size = 3 * len(self.places)

    def classes(self) -> list[str]:
        return self.labels

    def values(self, totals: np.ndarray) -> Values:
        return _scores(*(part.sum(-1) for part in np.split(totals, 3, axis=-1)))

    def details(self, totals: np.ndarray) -> dict[str, Any]:
        right, predicted, true = totals.reshape(3, -1)
        columns = _scores(right, predicted, true) | {"support": true.astype(int)}
        rows = ({name: column[row].item() for name, column in columns.items()} for row in range(len(self.places)))
        return {"by_class": dict(zip(self.places, rows, strict=True))}


def _scores(right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> Values:
    return {
        "precision": ratio(right, predicted),
        "recall": ratio(right, true),
        "f1": ratio(2 * right, predicted + true),
    }


class LabelF1(ByClass):
    """An invalid answer is wrong and is no class of its own, so micro-F1 is the share of right answers."""

    names: ClassVar[tuple[str, ...]] = ("micro_f1", "macro_f1")
    formats: ClassVar[tuple[str, ...]] = ("label",)

    def counts(self, sample: Sample) -> np.ndarray:
        cells = np.zeros((3, len(self.labels)))
        true = self.places[sample["target"]]
        cells[TRUE, true] = 1
        if sample["valid"]:
            cells[PREDICTED, self.places[sample["prediction"]]] = 1
            cells[RIGHT, true] = sample["prediction"] == sample["target"]
        return cells.ravel()

    def values(self, totals: np.ndarray) -> Values:
        """A label that is neither true nor predicted has no F1, so macro-F1 leaves it out, as scikit-learn does."""
        right, predicted, true = np.split(totals, 3, axis=-1)
        return {
            "micro_f1": ratio(right.sum(-1), true.sum(-1)),
            "macro_f1": ratio(ratio(2 * right, predicted + true).sum(-1), (predicted + true > 1e-9).sum(-1)),
        }


class LabelSetF1(LabelF1):
    formats = ("labels",)

    def counts(self, sample: Sample) -> np.ndarray:
        cells = np.zeros((3, len(self.labels)))
        cells[PREDICTED, [self.places[label] for label in sample["prediction"]]] = 1
        cells[TRUE, [self.places[label] for label in sample["target"]]] = 1
        cells[RIGHT] = cells[PREDICTED] * cells[TRUE]
        return cells.ravel()

    def values(self, totals: np.ndarray) -> Values:
        return super().values(totals) | {"micro_f1": ByClass.values(self, totals)["f1"]}


class PositiveF1(LabelF1):
    """Scores the positive label. An invalid answer is wrong, so it counts as the label that is not true."""

    names = ByClass.names

    def __init__(self, task: TaskSettings) -> None:
        super().__init__(task)
        self.positive = self.places[task.format.positive or ""]

    @classmethod
    def suits(cls, task: TaskSettings) -> bool:
        return task.format.positive is not None

    def counts(self, sample: Sample) -> np.ndarray:
        cells = super().counts(sample).reshape(3, 2)
        cells[PREDICTED] += 0 if sample["valid"] else 1 - cells[TRUE]
        return cells.ravel()

    def values(self, totals: np.ndarray) -> Values:
        return _scores(*(part[..., self.positive] for part in np.split(totals, 3, axis=-1)))


class LevelAccuracy(Metric):
    """Gives the share of paths that are right down to each level. A shorter path must be right as a whole."""

    names = tuple(f"level_{depth}_accuracy" for depth in range(1, MAX_LEVELS + 1))
    formats = ("label",)

    @classmethod
    def names_for(cls, task: TaskSettings) -> tuple[str, ...]:
        steps = max((label.count(LEVEL) for label in task.format.labels), default=0)
        return cls.names[: steps + 1] if steps and cls.suits(task) else ()

    def counts(self, sample: Sample) -> list[float]:
        predicted = sample["prediction"].split(LEVEL) if sample["valid"] else []
        true = sample["target"].split(LEVEL)
        return [*(predicted[:depth] == true[:depth] for depth in range(1, MAX_LEVELS + 1)), 1]


class SpanF1(ByClass):
    """Finds spans as seqeval does by default, which is conlleval's way."""

    formats = ("tags",)

    def __init__(self, task: TaskSettings) -> None:
        from seqeval.metrics.sequence_labeling import get_entities

        super().__init__(task)
        self._spans = get_entities

    def counts(self, sample: Sample) -> np.ndarray:
        predicted = set(self._spans(sample["prediction"]))
        true = set(self._spans(sample["target"]))
        cells = np.zeros((3, len(self.labels)))
        for row, spans in enumerate((predicted & true, predicted, true)):
            for kind, _, _ in spans:
                cells[row, self.places[kind]] += 1
        return cells.ravel()
