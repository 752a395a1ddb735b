"""The race on validation: the cheapest method first, and more rows for each while it is in reach of the leader."""

import math
import re
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.choice import steps
from benchmarks.choice.trials import Trial, best_of, lead, margin
from benchmarks.choice.worker import Worker
from benchmarks.config import Request, resolve
from benchmarks.console import note
from benchmarks.layers import merged
from benchmarks.runs.folder import Results
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_checked

UNITS = {"s": 1, "m": 60, "h": 3600}
CHECKING_FLOORS = ("random", "blind", "blind-title", "linear")
"""They expose shortcuts, or race as a method."""
GROWTH = 4
FIRST_ROWS = 1000
VALIDATION_ROWS = 3000
FIRST_ROWS_OF_A_WRITER = 128
VALIDATION_ROWS_OF_A_WRITER = 200
"""A model that writes its answers is a hundred times slower, so it starts with fewer rows of both kinds."""
MIN_SECONDS_OF_A_WRITER = 45
REPORT_SECONDS = 5


def seconds_in(budget: str | float) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smh])", str(budget).strip().lower())
    if not (match and float(match[1])):
        raise UserError(f"--budget is '{budget}'. Write it with a unit, as in 90s, 10m or 2h.")
    return float(match[1]) * UNITS[match[2]]


def changed(request: Request, **flags: Any) -> Request:
    return replace(request, flags=merged(request.flags, flags))


class Race:
    """Finished trials are reused, and count against the budget with the time that they once took."""

    def __init__(self, request: Request, folder: Path, worker: Worker, deadline: float) -> None:
        self.request = request
        self.folder = folder
        self.worker = worker
        self.deadline = deadline
        self.curves: dict[str, list[Trial]] = {}
        """By method or floor, its trials from the fewest training rows to the most."""
        self.stopped: dict[str, str] = {}
        """By method, why it got no more rows or none at all."""
        self._log: dict[str, float] = read_checked(folder / "seconds.json") or {}
        self._reading_seconds = math.inf

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def finalists(self) -> list[Trial]:
        return [curve[-1] for curve in self.curves.values()]

    def final_seconds(self, trial: Trial) -> float:
        """Estimates the run on test, with its floors and the measurement of its latency."""
        return 3 * trial.loading_seconds + trial.seconds_per_row * self.test_rows + REPORT_SECONDS

    def _spare(self) -> float:
        return self.left - self.final_seconds(best_of(self.finalists)) - self._floor_seconds()

    def _floor_seconds(self) -> float:
        """The floor `linear` is fitted again beside the winner."""
        return self.curves["linear"][-1].result["cost"]["fit_seconds"] if "linear" in self.curves else 0

    def plan(self, request: Request, name: str) -> steps.Plan:
        """Time beyond twice that of the first reading of the data is a download's, and is given back."""
        start = time.monotonic()
        plan = self.worker.call(steps.plan, request, self.folder / name)
        seconds = time.monotonic() - start
        self._reading_seconds = seconds if math.isinf(self._reading_seconds) else self._reading_seconds
        self.deadline += max(0, seconds - 2 * self._reading_seconds)
        self._planning_seconds = min(seconds, 2 * self._reading_seconds)
        return plan

    def carry_out(self, name: str, seconds: float | None) -> tuple[Results, float]:
        """Does the run that was planned last."""
        if name in self._log:
            self.deadline -= self._log[name] - self._planning_seconds
        else:
            start = time.monotonic()
            self.worker.call(steps.carry_out, seconds or math.inf, timeout=seconds)
            self._log[name] = time.monotonic() - start + self._planning_seconds
            write_checked(self.folder / "seconds.json", self._log)
        return Results(self.folder / name), self._log[name]

    def _on_validation(self, method: str, **flags: Any) -> Request:
        request = changed(self.request, method=method, test_on="validation", limit=VALIDATION_ROWS, floors=[])
        if self.request.method(method).settings.kind != "causal" and "method" not in self.request.flags:
            request.flags.pop("model", None)
        return changed(request, **flags)

    def run_floors(self) -> None:
        """They have no deadline, so that there is always a result."""
        (task,) = resolve(changed(self.request, method="floors")).tasks.values()
        floors = [name for name in task.floors if name not in CHECKING_FLOORS] or task.floors[:1]
        request = self._on_validation("floors", floors=floors)
        plan = self.plan(request, "floors")
        self.test_rows = plan.test_rows
        self.available = plan.available
        run, _ = self.carry_out("floors", None)
        self.curves |= {row["system"]: [Trial(run, row, request)] for row in run["results"]}

    def run_method(self, method: str) -> None:
        try:
            self.stopped[method] = self._climb(method)
        except TimeoutError:
            self.stopped[method] = "The budget ran out."
        except UserError as error:
            self.stopped[method] = str(error)

    def _sizes(self, method: str, first: int) -> list[int | None]:
        if not resolve(self._on_validation(method)).trains:
            return [None]
        asked = self.request.chosen("train_size")
        most = self.available if asked in (None, "all") else min(int(asked), self.available)
        # The last step is small enough to tell whether more labels would help.
        rungs = max(1, int(math.log(max(most / first, 1), GROWTH)))
        return list(dict.fromkeys(max(1, most // GROWTH**rung) for rung in range(rungs, -1, -1)))

    def _climb(self, method: str) -> str:
        """Gives the reason for which the method gets no more."""
        kind = self.request.method(method)
        writes = kind.needs_model and kind.settings.writes
        limit = VALIDATION_ROWS_OF_A_WRITER if writes else VALIDATION_ROWS
        sizes = self._sizes(method, FIRST_ROWS_OF_A_WRITER if writes else FIRST_ROWS)
        curve: list[Trial] = []
        work = 0
        while sizes:
            size = sizes[0]
            name = f"{method}-{size or 0}"
            if name not in self._log and self._spare() < (MIN_SECONDS_OF_A_WRITER if writes else REPORT_SECONDS):
                raise TimeoutError
            request = self._on_validation(method, limit=limit, **({"train_size": size} if size else {}))
            plan = self.plan(request, name)
            if curve and plan.rows <= curve[-1].rows:
                break
            if curve and name not in self._log and not self._can_afford(curve[-1], plan.work / work):
                if not size or size // 2 < 1.5 * curve[-1].rows:
                    raise TimeoutError
                sizes = [size // 2]
                continue
            note(f"{method}{f' on {plan.rows:,} rows' if size else ''}, with {max(0, self.left):.0f} s left")
            run, seconds = self.carry_out(name, max(self._spare(), 0.001))
            curve.append(Trial.of_method(run, request, seconds))
            self.curves[method] = curve
            work = plan.work
            del sizes[0]
            if sizes and not self._is_in_reach(curve, len(sizes)):
                return "More rows would not bring it up to the leader."
        return ""

    def _can_afford(self, last: Trial, growth: float) -> bool:
        more = last.result["cost"]["fit_seconds"] * (growth - 1)
        return last.seconds + more < min(self._spare(), self.left - self.final_seconds(last))

    def _is_in_reach(self, curve: list[Trial], rungs_left: int) -> bool:
        """Assumes that each further step gains as much as the last did, which flatters it."""
        leader = best_of(self.finalists)
        if len(curve) < 2 or leader is curve[-1]:
            return True
        gain = max(0, margin(curve[-1], curve[-2]))
        return lead(curve[-1], leader).difference["high"] + gain * rungs_left >= 0

    def latency(self, trial: Trial) -> dict[str, float] | None:
        with suppress(UserError):
            return self.worker.call(steps.latency, trial.run.folder)
        return None
