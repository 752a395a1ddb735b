"""One label from a fixed list, or several."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datamodules.examples import Fields
from datamodules.formats.base import Format, Parsed, choices_line

LEVEL = " > "
"""Stands between the levels of a label that is a path."""
MAX_OPTIONS = 200
MAX_LABELS_IN_A_ROW = 20
NO_LABELS = "(none)"


class Label(Format):
    """Few labels are each scored. Many, or long paths, are written under the constraint of a trie."""

    def __init__(self, labels: Sequence[str], positive: str | None = None, score_paths: bool = False) -> None:
        super().__init__(labels)
        self.positive = positive
        self._legal = set(labels)
        has_paths = any(LEVEL in label for label in labels)
        self._options = self.labels if len(labels) <= MAX_OPTIONS and (score_paths or not has_paths) else ()
        first_levels = list(dict.fromkeys(label.partition(LEVEL)[0] for label in labels))
        self._guide = choices_line("Answer with one of", labels) or choices_line(
            f"Answer with a path such as 'A{LEVEL}B' that begins with one of", first_levels if has_paths else []
        )

    def render(self, fields: Fields, target: str) -> str:
        return target

    def parse(self, fields: Fields, output: str) -> Parsed:
        answer = output.strip()
        return Parsed(answer, True) if answer in self._legal else Parsed(None, False)

    def guide(self, fields: Fields) -> str:
        return self._guide

    def options(self, fields: Fields) -> tuple[str, ...]:
        return self._options

    def continuations(self, fields: Fields, written: Sequence[str]) -> tuple[str, ...]:
        return () if written else self.labels

    def longest(self, fields: Fields, size: Callable[[tuple[str, ...], bool], int]) -> int:
        return size(self.labels, True)

    def margin(self, scores: Mapping[str, float]) -> float:
        """Gives the log-odds of the positive label."""
        return sum(score if label == self.positive else -score for label, score in scores.items())

    def decided(self, prediction: Any, scores: Mapping[str, float], threshold: float | None) -> Any:
        if threshold is None:
            return prediction
        is_positive = self.margin(scores) > threshold
        return next(label for label in self.labels if (label == self.positive) == is_positive)


class Labels(Format):
    """Any number of labels, written with a semicolon between them."""

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(labels)
        self._legal = set(labels)
        self._last = tuple(f" {label}" for label in labels)
        self._first = (NO_LABELS, *labels, *(f"{label};" for label in labels))
        self._later = (*self._last, *(f"{piece};" for piece in self._last))

    def render(self, fields: Fields, target: list[str]) -> str:
        return "; ".join(target) or NO_LABELS

    def parse(self, fields: Fields, output: str) -> Parsed:
        if output.strip() == NO_LABELS:
            return Parsed([], True)
        named = set(re.split(r"\s*;\s*", output.strip()))
        return Parsed(sorted(named), True) if named <= self._legal else Parsed([], False)

    def guide(self, fields: Fields) -> str:
        return choices_line("Answer with all that apply, with a semicolon between them", self.labels)

    def _most(self) -> int:
        return min(len(self.labels), MAX_LABELS_IN_A_ROW)

    def continuations(self, fields: Fields, written: Sequence[str]) -> tuple[str, ...]:
        if not written:
            return self._first
        if not written[-1].endswith(";"):
            return ()
        return self._later if len(written) + 1 < self._most() else self._last

    def longest(self, fields: Fields, size: Callable[[tuple[str, ...], bool], int]) -> int:
        return size(self._first, True) + max(1, self._most() - 1) * size(self._later, False)
