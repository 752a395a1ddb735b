"""Graded relevance, from a table or from the ESCI files."""

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.tables import Cell
from datamodules.settings import ESCI_GAINS, TaskSettings
from datamodules.sources.base import Row
from datamodules.sources.columns import number_in, text
from datamodules.sources.esci import Esci
from datamodules.sources.layouts import ProductLayout
from datamodules.text import visible

KNOWN_GAINS = (ESCI_GAINS, {"Exact": 2, "Partial": 1, "Irrelevant": 0})
"""These are the labels of ESCI and of WANDS."""
MAX_LEVELS = 7


def grade_format(gains: Mapping[str, float]) -> dict[str, Any]:
    labels = sorted(gains, key=lambda label: (-gains[label], label))
    return {"labels": labels, "grades": [gains[label] for label in labels]}


def _with_initials(gains: Mapping[str, float]) -> dict[str, float]:
    initials = {visible(label[0]): gain for label, gain in gains.items() if label[0].isalpha()}
    return (initials if len(initials) == len(gains) else {}) | {visible(label): gain for label, gain in gains.items()}


def _levels(grades: Collection[float]) -> dict[str, float]:
    """Gives the few grades among which a language model chooses."""
    low = min(grades)
    high = max(grades)
    whole = range(math.floor(low), math.ceil(high) + 1)
    if len(grades) <= MAX_LEVELS and (len(whole) < 3 or len(whole) > MAX_LEVELS):
        levels = list(grades)
    else:
        levels = list(whole) if 3 <= len(whole) <= MAX_LEVELS else list(np.linspace(low, high, 5))
    return {name: float(name) for name in (f"{level:.3g}" for level in levels)}


class GradedPairs(ProductLayout):
    targets = ("grade", "relevance", "esci_label", "label", "judgement", "judgment", "rating")
    optional = may_lack = ("brand", "color", "bullets", "description")
    subject = "query"

    def __init__(self, settings: TaskSettings) -> None:
        super().__init__(settings)
        gains = settings.gains or dict(zip(settings.format.labels, settings.format.grades, strict=False))
        self.gains = _with_initials(gains)
        self.takes_numbers = all(number_in(label) in (None, gain) for label, gain in gains.items())
        """Where `gains` turns 3 into 7, a grade of 2.5 has no meaning."""

    def found_in(self, path: Path) -> dict[str, Any]:
        if self.settings.gains:
            return {"format": grade_format(self.settings.gains)}
        written = {visible(text(cells["target"])) for _, cells in self.labelled_table(path)} - {""}
        grades = set(map(number_in, written))
        if written and None not in grades:
            return {"format": grade_format(_levels({max(grade, 0) for grade in grades if grade is not None}))}
        for gains in KNOWN_GAINS:
            if written <= _with_initials(gains).keys():
                return {"format": grade_format(gains)}
        words = sorted(name for name in written if number_in(name) is None)
        raise UserError(
            f"{path} has grades that are no numbers: {', '.join(words[:10])}. "
            "Say what each is worth, as in --set 'gains={good: 2, fair: 1, bad: 0}'."
        )

    def target_of(self, fields: Fields, cell: Cell) -> float:
        written = text(cell)
        grade = self.gains.get(visible(written), number_in(written) if self.takes_numbers else None)
        if grade is None:
            raise ValueError(f"the grade '{written}' has no gain. Mend it, or add it to `gains`.")
        if grade < 0:
            raise ValueError(f"the grade {written} is below 0, which NDCG cannot weigh. Shift the grades with `gains`.")
        return float(grade)

    def prediction_of(self, fields: Fields, cell: Cell) -> float:
        """A system's score may lie on any scale."""
        score = number_in(text(cell))
        return self.target_of(fields, cell) if score is None else score


class EsciGrades(Esci):
    as_table = "datamodules.sources.relevance:GradedPairs"

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        grades = dict(zip(self.settings.format.labels, self.settings.format.grades, strict=True)) | self.settings.gains
        return ((id_, fields, float(grades[label])) for id_, fields, label in super().read(rows))

    @classmethod
    def open_settings(cls, settings: TaskSettings) -> dict[str, Any]:
        return {"format": grade_format(settings.gains or ESCI_GAINS)}
