"""A system's answers to some rows, and paired tests between two that need not have answered the same ones."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.config import Request
from benchmarks.layers import built_in
from benchmarks.runs.folder import Results
from benchmarks.scoring.compare import LEVEL
from benchmarks.scoring.statistics import paired
from benchmarks.scoring.tally import Tally, key_of
from datamodules.samples import Estimate, Result, Sample
from lit_modules.answer import Answer

SHORTEST_TIMED_SECONDS = 1.0
"""A shorter time on validation is mostly overhead and noise."""


@dataclass(eq=False)
class Trial:
    run: Results
    result: Result
    request: Request
    seconds: float = 0
    """What the whole run took, with loading."""
    members: "Sequence[Trial]" = ()
    """The systems that a blend or a cascade is made of."""

    @classmethod
    def of_method(cls, run: Results, request: Request, seconds: float = 0) -> "Trial":
        """Takes the decoding whose answers `predict` gives."""
        return cls(run, (run.method_results or sorted(run["results"], key=run.merit))[-1], request, seconds)

    @property
    def name(self) -> str:
        settings = self.run.settings
        if self.result["floor"]:
            return self.result["system"]
        if predictions := getattr(settings, "predictions", None):
            return Path(predictions).name
        if self.members:
            return f"{settings.method} of {' and '.join(member.name for member in self.members)}"
        # A hub name begins with what the model was tuned on, and ends with its version.
        model = re.sub(r"^(all|ms-marco)-|-v\d+$", "", Path(settings.model or "").name)
        return f"{settings.method} ({model})" if settings.needs_model else settings.method

    @property
    def rows(self) -> int:
        """The training rows."""
        if self.members:
            return max(member.rows for member in self.members)
        return self.run["rows"][self.result["task"]]["train"]["used"] if self.run.settings.trains else 0

    @property
    def is_served(self) -> bool:
        return any(trial.run.settings.served for trial in (self, *self.members))

    @property
    def cost(self) -> tuple[float, ...]:
        """Orders systems from the cheapest. A server's tokens count as dearer than any time on our own device.

        Of two that are too quick to time, the simpler comes first, so that a busy moment cannot change the winner.
        """
        cost = self.result["cost"]
        rows = self.result["n"]
        tokens = self.is_served * (1 + (cost["prompt_tokens"] + cost["output_tokens"]) / rows)
        seconds = max(cost["predict_seconds"], SHORTEST_TIMED_SECONDS) / rows
        if self.result["floor"]:
            return tokens, seconds
        methods = [*built_in()["methods"], self.run.settings.method]
        has_model = any(trial.run.settings.needs_model for trial in (self, *self.members))
        return tokens, seconds, has_model, len(self.members), methods.index(self.run.settings.method)

    @property
    def metric(self) -> str:
        return next(iter(self.result["metrics"]))

    @property
    def score(self) -> Estimate:
        return self.result["metrics"][self.metric]

    @property
    def seconds_per_row(self) -> float:
        return self.result["cost"]["predict_seconds"] / self.result["n"]

    @property
    def loading_seconds(self) -> float:
        cost = self.result["cost"]
        return max(0, self.seconds - cost["fit_seconds"] - cost["predict_seconds"])

    def __getstate__(self) -> dict[str, Any]:
        """Another process reads the samples from the run's folder."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def samples(self) -> dict[str, Sample]:
        return {sample["id"]: sample for sample in self.run.samples() if key_of(sample) == key_of(self.result)}

    @cached_property
    def answers(self) -> dict[str, Answer]:
        return {id_: Answer.of(sample) for id_, sample in self.samples.items()}

    @cached_property
    def margins(self) -> "dict[Trial, float]":
        """Holds those that are known, since a race asks for its leader again and again."""
        return {}

    def tally_of(self, samples: Iterable[Sample]) -> Tally:
        counted = Tally(self.run.settings.tasks[self.result["task"]], whole_groups=False)
        for sample in samples:
            counted.add(sample)
        return counted

    def tally(self, other: "Trial") -> Tally:
        """Counts the rows that the other has answered too."""
        return self.tally_of(sample for id_, sample in self.samples.items() if id_ in other.samples)


class Lead(NamedTuple):
    """How much better one system is than another. Where less of the metric is better, a lead is still above 0."""

    difference: Estimate
    p_value: float
    rows: int

    @property
    def is_ahead(self) -> bool:
        return self.p_value <= LEVEL and self.difference["value"] > 0

    @property
    def is_beyond_noise(self) -> bool:
        standard_error = (self.difference["high"] - self.difference["low"]) / 2 / 1.96
        return self.difference["value"] > standard_error

    @property
    def is_behind(self) -> bool:
        return self.p_value <= LEVEL and self.difference["value"] < 0


def lead(trial: Trial, over: Trial) -> Lead:
    """Tests the two on the rows that both have answered."""
    ours = trial.tally(over)
    measure = ours.measure
    difference, p_value = paired(
        over.tally(trial).counts,
        ours.counts,
        lambda totals: measure.sign * measure.values(totals)[measure.headline],
        measure.bounds[measure.headline],
    )
    return Lead(difference, p_value, ours.n)


def merit(counted: Tally) -> float:
    """Gives the headline metric, with the sign that makes more of it better."""
    measure = counted.measure
    return measure.sign * float(measure.values(counted.counts.sum(0))[measure.headline])


def margin(trial: Trial, over: Trial) -> float:
    """Gives the lead's value alone, which needs no resampling."""
    if over not in trial.margins:
        tallies = (trial.tally(over), over.tally(trial))
        trial.margins[over] = merit(tallies[0]) - merit(tallies[1])
    return trial.margins[over]


def best_of(trials: list[Trial]) -> Trial:
    best = trials[0]
    for trial in trials[1:]:
        best = trial if margin(trial, best) > 0 else best
    return best


def cheapest_as_good(trials: list[Trial]) -> Trial:
    """Gives the cheapest system that no other leads by more than one standard error.

    A test at 5% would let a floor win whenever validation is small. The best alone would not do as the yardstick,
    since it may have answered too few rows to tell anything from.
    """
    for trial in sorted(trials, key=lambda trial: trial.cost):
        rivals = (other for other in trials if other is not trial and margin(other, trial) > 0)
        if not any(lead(rival, trial).is_beyond_noise for rival in rivals):
            return trial
    return best_of(trials)
