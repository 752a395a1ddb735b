"""Labels and grades as the numbers that a model learns, and its scores as answers."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from datamodules.examples import Example
from lit_modules.answer import Answer
from lit_modules.classic.schema import Schema

MAX_SCORES = 20
"""A sample holds the log-probabilities of so many labels at most."""


class LabelTargets:
    """A model has a logit for each label."""

    def __init__(self, schema: Schema) -> None:
        self.labels = schema.labels
        self.outputs = len(self.labels)
        self._numbers = {label: number for number, label in enumerate(self.labels)}

    def numbers(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([self._numbers[example.target] for example in examples])

    def answers(self, examples: Sequence[Example], logits: np.ndarray) -> list[Answer]:
        scores = log_softmax(logits, axis=1)
        kept = min(MAX_SCORES, self.outputs)
        best = np.sort(np.argpartition(-scores, kept - 1)[:, :kept])
        answers = []
        for example, numbers, values in zip(examples, best, np.take_along_axis(scores, best, 1), strict=True):
            by_label = dict(zip([self.labels[number] for number in numbers], values.tolist(), strict=True))
            answers.append(Answer(example, self.labels[numbers[values.argmax()]], scores=by_label))
        return answers


class GradeTargets:
    """A model has one output, which is the grade."""

    outputs = 1

    def numbers(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([example.target for example in examples], float)

    def answers(self, examples: Sequence[Example], grades: np.ndarray) -> list[Answer]:
        return [Answer(example, grade) for example, grade in zip(examples, grades[:, 0].tolist(), strict=True)]


Targets = LabelTargets | GradeTargets


def targets_of(schema: Schema) -> Targets:
    return GradeTargets() if schema.kind == "grade" else LabelTargets(schema)
