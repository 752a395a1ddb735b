"""A number that orders a query's products. A language model writes the nearest of a few named grades."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from datamodules.examples import Fields
from datamodules.formats.base import Format, Parsed, choices_line


class Grade(Format):
    def __init__(self, labels: Sequence[str], grades: Sequence[float]) -> None:
        super().__init__(labels)
        self.grades = dict(zip(labels, grades, strict=True))

    def render(self, fields: Fields, target: float) -> str:
        return min(self.labels, key=lambda label: abs(self.grades[label] - target))

    def parse(self, fields: Fields, output: str) -> Parsed:
        grade = self.grades.get(output.strip())
        return Parsed(grade, grade is not None)

    def guide(self, fields: Fields) -> str:
        return choices_line("Answer with one of these, from best to worst", self.labels)

    def options(self, fields: Fields) -> tuple[str, ...]:
        return self.labels

    def decided(self, prediction: Any, scores: Mapping[str, float], threshold: float | None) -> float:
        """Gives the expected grade, which orders products more finely than the likeliest one does."""
        best = max(scores.values())
        weights = {label: math.exp(score - best) for label, score in scores.items()}
        return sum(self.grades[label] * weight for label, weight in weights.items()) / sum(weights.values())
