"""The race of `choose`, whose trials must fit a time budget and a limit on what servers may cost."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Queue
from threading import Lock

from benchmarks.choice import steps
from benchmarks.choice.race import OUT_OF_TIME, Contender, Race, changed, ladder, writes
from benchmarks.choice.trials import Trial, best_of
from benchmarks.choice.worker import Worker
from benchmarks.config import Request, resolve
from benchmarks.console import note
from benchmarks.report.terminal import price_per_thousand
from benchmarks.runs.folder import Results
from benchmarks.settings import RunSettings
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_checked

UNITS = {"s": 1, "m": 60, "h": 3600}
MIN_SECONDS_OF_A_WRITER = 45
REPORT_SECONDS = 5
MIN_TEST_ROWS = 200
RESTART_SECONDS = 7
"""A model's trial may have to be killed, and the next worker then imports the libraries again."""


def seconds_in(budget: str | float) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smh])", str(budget).strip().lower())
    if not (match and float(match[1])):
        raise UserError(f"--budget is '{budget}'. Write it with a unit, as in 90s, 10m or 2h.")
    return float(match[1]) * UNITS[match[2]]


class BudgetedRace(Race):
    """Finished trials are reused, and count against the budget with the time and the money that they once took."""

    def __init__(self, settings: RunSettings, folder: Path, workers: Sequence[Worker], deadline: float) -> None:
        super().__init__()
        self.settings = settings
        self.folder = folder
        self.deadline = deadline
        self.devices = len(workers)
        self.money_left = settings.max_cost or math.inf
        self._free = Queue[Worker]()
        for worker in workers:
            self._free.put(worker)
        self._seconds: dict[str, float] = read_checked(folder / "seconds.json") or {}
        self._plans: dict[Trial, steps.Plan] = {}
        self._lock = Lock()

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    @contextmanager
    def worker(self) -> Iterator[Worker]:
        worker = self._free.get()
        try:
            yield worker
        finally:
            self._free.put(worker)

    def _spare(self) -> float:
        """Keeps time to test the leader, or a blend, and to time it. The floor `linear` is fitted again beside it."""
        finalists = self.finalists
        blended = [trial for trial in finalists if not (trial.result["floor"] or writes(trial.run.settings))]
        tested = {best_of(finalists), *blended}
        testing = 2 * max(trial.loading_seconds for trial in tested)
        for trial in tested:
            rows = min(self.test_rows, MIN_TEST_ROWS) if writes(trial.run.settings) else self.test_rows
            testing += trial.seconds_per_row * rows
        floor = self.curves["linear"][-1].result["cost"]["fit_seconds"] if "linear" in self.curves else 0
        return self.left - testing - floor - REPORT_SECONDS

    def plan(self, worker: Worker, request: Request, name: str) -> steps.Plan:
        plan = worker.call(steps.plan, request, self.folder / name)
        with self._lock:
            self.deadline += plan.download_seconds
        return plan

    def carry_out(self, worker: Worker, name: str, plan: steps.Plan, seconds: float | None) -> tuple[Results, float]:
        """Does the run that the worker planned last."""
        start = time.monotonic()
        if name not in self._seconds:
            worker.call(steps.carry_out, seconds or math.inf, timeout=seconds)
        with self._lock:
            if name in self._seconds:
                self.deadline -= (self._seconds[name] - plan.seconds) / self.devices
            else:
                self._seconds[name] = time.monotonic() - start + plan.seconds
                write_checked(self.folder / "seconds.json", self._seconds)
        return Results(self.folder / name), self._seconds[name]

    def run_whole(self, request: Request, name: str) -> tuple[Results, steps.Plan]:
        """It has no deadline, so that there is always a result."""
        with self.worker() as worker:
            plan = self.plan(worker, request, name)
            return self.carry_out(worker, name, plan, None)[0], plan

    def run_floors(self, request: Request) -> None:
        run, plan = self.run_whole(request, "floors")
        self.test_rows = plan.test_rows
        self.available = plan.available
        self.curves |= {row["system"]: [Trial(run, row, request)] for row in run["results"]}

    def sizes(self, contender: Contender) -> Sequence[int | None]:
        settings = resolve(contender.request)
        asked = contender.request.chosen("train_size")
        most = self.available if asked in (None, "all") else min(int(asked), self.available)
        return ladder(settings, most) if settings.trains else [None]

    def trial(self, contender: Contender, size: int | None) -> Trial | None:
        """A size that the budget has no room for is cut by a quarter, for as long as that is still a step up."""
        name = f"{contender.name}-{size or 0}"
        request = changed(contender.request, train_size=size) if size else contender.request
        settings = resolve(request)
        restart = RESTART_SECONDS * (settings.needs_model or hasattr(settings, "features"))
        is_new = name not in self._seconds
        is_slow = writes(settings) and not settings.served
        if is_new and self._spare() < (MIN_SECONDS_OF_A_WRITER if is_slow else REPORT_SECONDS + restart):
            raise TimeoutError
        last = self.curves.get(contender.name, [None])[-1]
        with self.worker() as worker:
            plan = self.plan(worker, request, name)
            if last and plan.rows <= last.rows:
                return None
            if not (last and is_new) or self._can_afford(last, plan):
                self._pay(plan)
                note(
                    f"{contender.name}{f' on {plan.rows:,} rows' if size else ''}, with {max(0, self.left):.0f} s left"
                )
                run, seconds = self.carry_out(worker, name, plan, max(self._spare() - restart, 0.001))
                trial = Trial.of_method(run, request, seconds)
                self._plans[trial] = plan
                return trial
        if not (size and last) or size * 3 // 4 < 1.5 * last.rows:
            raise TimeoutError
        self.stopped[contender.name] = OUT_OF_TIME
        return self.trial(contender, size * 3 // 4)

    def _can_afford(self, last: Trial, plan: steps.Plan) -> bool:
        more = last.result["cost"]["fit_seconds"] * (plan.work / self._plans[last].work - 1)
        return last.seconds + more < self._spare()

    def _pay(self, plan: steps.Plan) -> None:
        """A server's trial is charged the most that it can cost, and must leave enough to test it."""
        price = self._price(plan)
        with self._lock:
            if price * (1 + min(self.test_rows, MIN_TEST_ROWS) / plan.answers) > self.money_left:
                raise UserError(f"Its trial could cost {price:.3g}, and with its test that is beyond max_cost.")
            self.money_left -= price

    def _price(self, plan: steps.Plan) -> float:
        if not (self.settings.max_cost and plan.tokens):
            return 0
        cost = dict(zip(("prompt_tokens", "output_tokens"), plan.tokens, strict=True))
        return price_per_thousand({"cost": cost, "n": 1000}, True, self.settings.prices) or 0

    def test_limit(self, winner: Trial) -> int | str:
        """A slow or dear winner is tested on as many rows as there is time and money for."""
        seconds = max(REPORT_SECONDS, self.left - REPORT_SECONDS - 2 * winner.loading_seconds)
        rows = max(MIN_TEST_ROWS, seconds / max(winner.seconds_per_row, 1e-9))
        for plan in (self._plans[trial] for trial in (winner, *winner.members) if trial in self._plans):
            if price := self._price(plan):
                rows = min(rows, self.money_left * plan.answers / price)
        return "all" if rows >= self.test_rows else max(1, int(rows))

    def latency(self, trial: Trial) -> dict[str, float] | None:
        """A server's is unknown, since its replies are cached and new ones cost money."""
        with suppress(UserError), self.worker() as worker:
            return None if trial.is_served else worker.call(steps.latency, trial.run.folder)
        return None
