"""Which of two systems is better, how sure that is, and whether format or substance is the cause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from benchmarks.layers import Layer
from benchmarks.runs.folder import Results
from benchmarks.scoring.statistics import holm, paired
from benchmarks.scoring.systems import Entry, Labelled, read_entries, read_runs
from datamodules.samples import Estimate

LEVEL = 0.05


@dataclass(frozen=True)
class Pair:
    task: str
    metric: str
    system: str
    against: str
    difference: Estimate
    p_value: float
    p_holm: float
    kept: float | None
    """The system's score as a share of the other's."""
    substance: float | None
    """The part of the difference that remains under constrained decoding."""
    sign: int
    """It is 1 where more of the metric is better, and -1 where less is."""

    @property
    def format(self) -> float | None:
        return None if self.substance is None else self.difference["value"] - self.substance

    @property
    def verdict(self) -> str:
        if self.p_holm > LEVEL:
            return "cannot tell"
        return "better" if self.difference["value"] * self.sign > 0 else "worse"


@dataclass(frozen=True)
class Comparison:
    runs: list[Labelled]
    entries: dict[str, list[Entry]]
    """By task, or by task and kind of question."""
    pairs: list[Pair]
    win_rates: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """By task, the rows of its table of pairwise judging."""

    def headlines(self, task: str) -> list[Entry]:
        return _headlines(self.entries[task])


def compare_runs(
    places: Sequence[Any], against: str = "all", changes: Callable[[Results, str], Layer] = lambda run, task: {}
) -> Comparison:
    """`changes` gives other metrics for a run's task."""
    runs = read_runs(places)
    entries = read_entries(runs, changes)
    return Comparison(runs, entries, [pair for name, rows in entries.items() for pair in _pairs(name, rows, against)])


def _headlines(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.decoding != "constrained"]


def _pairs(table: str, entries: list[Entry], against: str) -> list[Pair]:
    """The tests of one task, which are one family for Holm's correction."""
    systems = [entry for entry in _headlines(entries) if not entry.floor]
    floors = sorted((entry for entry in entries if entry.floor), key=lambda entry: (-entry.merit, entry.label))
    couples = [couple for couple in combinations(systems, 2) if against == "all" or couple[0] is systems[0]]
    # A language model may start from the floor `boosted`, and what it adds to that is always tested.
    rivals = [floor for floor in floors if floor is floors[0] or floor.results[0]["system"] == "boosted"]
    couples += [(floor, system) for floor in rivals for system in systems]
    measure = entries[0].measure
    metric = measure.headline
    tests = [
        paired(first.counts, second.counts, lambda totals: measure.values(totals)[metric], measure.bounds[metric])
        for first, second in couples
    ]

    # A system that writes no text is always in format.
    in_format = {entry.label: entry.headline["value"] for entry in entries if entry.decoding != "free"}
    has_format = any(entry.decoding == "constrained" for entry in entries)
    pairs = []
    for (first, second), (difference, p_value), p_holm in zip(couples, tests, holm([p for _, p in tests]), strict=True):
        kept = second.headline["value"] / first.headline["value"] if first.headline["value"] else None
        split = has_format and first.label in in_format and second.label in in_format
        substance = in_format[second.label] - in_format[first.label] if split else None
        pairs.append(
            Pair(table, metric, second.label, first.label, difference, p_value, p_holm, kept, substance, measure.sign)
        )
    return pairs
