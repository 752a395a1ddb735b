"""How long a run would take, from the same run on a few rows."""

import time
from collections.abc import Iterator
from contextlib import chdir, closing
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.choice.worker import Worker
from benchmarks.settings import RunSettings
from datamodules.errors import UserError, first_line

MAX_SECONDS = 90
ENOUGH_SECONDS = 2
"""A part of the run gets more rows until it takes so long."""
FIRST_ROWS = 8
GROWTH = 4


class Timing(NamedTuple):
    rows: int
    seconds: float
    """All that the part took."""
    inner_seconds: float
    """What the model's own work took."""

    def scaled(self, earlier: "Timing", rows: float) -> float:
        """Continues the line through both. Its slope is bounded, since the first probe also warms things up."""
        slope = (self.seconds - earlier.seconds) / (self.rows - earlier.rows) if self.rows > earlier.rows else 0
        slope = min(max(slope, 0.7 * self.inner_seconds / self.rows), self.seconds / self.rows)
        return self.seconds + slope * (rows - self.rows)


def _probe(settings: RunSettings, train_rows: int, test_rows: int) -> tuple[Timing, Timing]:
    """Gives the timing of one epoch, and that of everything else."""
    from benchmarks.runs.run import Run
    from lit_modules.settings import SearchSettings

    sizes = {"train_size": train_rows, "limit": test_rows, "extra_metrics": []}
    tasks = {
        name: task.model_copy(update=sizes | {"validation_size": min(task.validation_size, 2)})
        for name, task in settings.tasks.items()
    }
    alone = {"tasks": tasks, "devices": 1, "num_nodes": 1, "strategy": "auto"}
    once = {"epochs": 1, "search": SearchSettings()} if hasattr(settings, "epochs") else {}
    with TemporaryDirectory() as folder, chdir(folder):
        run = Run(settings.model_copy(update=alone | once), "run")
        start = time.monotonic()
        results = run.carry_out()
        seconds = time.monotonic() - start
    costs = {row["task"]: row["cost"] for row in reversed(results["results"])}.values()
    fit = results["card"]["fit_seconds"] if settings.trains else 0
    trained, tested = (sum(rows[split]["used"] for rows in results["rows"].values()) for split in ("train", "test"))
    return Timing(max(1, trained), fit, fit), Timing(
        tested, seconds - fit, sum(cost["predict_seconds"] for cost in costs)
    )


def measured_seconds(settings: RunSettings) -> float:
    from benchmarks.runs.checkpoints import search_points
    from benchmarks.runs.run import Run

    start = time.monotonic()
    whole = Run(settings, check=False)
    reading = time.monotonic() - start
    settings = whole.settings
    tasks = whole.data.tasks.values()
    training = sum(len(task.train) for task in tasks) * settings.trains
    testing = sum(len(task.test) for task in tasks)
    sizes = [getattr(settings, "batch_size", FIRST_ROWS), FIRST_ROWS // 2]
    fits, rests = ([timing] for timing in _probe(settings, *sizes))
    while True:
        short = [
            timings[-1].inner_seconds < ENOUGH_SECONDS and size < rows
            for timings, size, rows in zip((fits, rests), sizes, (training, testing), strict=True)
        ]
        if not any(short):
            break
        sizes = [size * GROWTH if grows else size for size, grows in zip(sizes, short, strict=True)]
        for timings, timing, grew in zip((fits, rests), _probe(settings, *sizes), short, strict=True):
            timings += [timing] * grew
    epochs = getattr(settings, "epochs", 1) * max(1, len(search_points(settings))) * settings.trains
    answers = testing + sum(len(task.validation) * (epochs + bool(task.settings.format.positive)) for task in tasks)
    fit = fits[-1].scaled(fits[-2:][0], training * epochs) if training else 0
    return reading + (fit + rests[-1].scaled(rests[-2:][0], answers)) / (settings.devices * settings.num_nodes)


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.0f} seconds"


def estimates(runs: list[RunSettings]) -> Iterator[float | str]:
    """Gives each run's seconds without start-up, or why they are unknown. It downloads no model and asks no server."""
    with closing(Worker({"HF_HUB_OFFLINE": "1"}, quiet=True)) as worker:
        for settings in runs:
            summaries = getattr(settings, "summaries", None)
            if settings.served or (summaries and summaries.api):
                yield "unknown, since measuring a server costs money"
                continue
            try:
                yield worker.call(measured_seconds, settings, timeout=MAX_SECONDS)
            except TimeoutError:
                yield f"unknown, since a few rows already take over {MAX_SECONDS} seconds"
            except UserError as error:
                is_missing = "Cannot load" in str(error) or "not cached" in str(error)
                yield "unknown until its model is downloaded" if is_missing else f"unknown: {first_line(error)}"


def in_words(estimate: float | str) -> str:
    return estimate if isinstance(estimate, str) else f"about {duration(max(1, estimate))}"
