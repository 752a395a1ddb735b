"""What the worker is asked to do. The libraries are imported only there."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.choice.trials import Trial
from benchmarks.config import Request, resolve
from benchmarks.settings import RunSettings
from datamodules.errors import UserError

LATENCY_ROWS = 20
PACE_STEPS = 5
_planned: list[Any] = []
"""Holds the run that `plan` made last, so that its data is read once."""


class Plan(NamedTuple):
    rows: int
    """The training rows that the run would use."""
    available: int
    work: int
    """The rows times the epochs."""
    test_rows: int
    """All that the test split has."""
    answers: int
    """The rows that the run would answer."""
    tokens: tuple[int, float] | None
    """For a server: about how many prompt tokens, and at most how many output tokens."""
    seconds: float
    download_seconds: float


def devices(settings: RunSettings, asked: int | None) -> list[dict[str, str]]:
    """Gives the environment of a worker for each GPU, or for each of `asked` shares of the machine."""
    from benchmarks.runs.workers import gpu_count, slot_variables

    gpus = gpu_count(settings)
    return slot_variables(asked or max(1, gpus), gpus, 1)


def _download(run: Any) -> None:
    from lit_modules.pretrained import locate

    if run.base:
        run.base.download()
    used = run.folder.inputs.get("vector_inputs", {})
    for kind, encoder in (("title", "text_encoder"), ("media", "image_encoder")):
        if kind in used:
            locate(getattr(run.settings.features, encoder)).download()


def plan(request: Request, folder: Path) -> Plan:
    """Reads the data and fetches the models."""
    from benchmarks.runs.run import Run

    start = time.monotonic()
    _planned[:] = [run := Run(resolve(request), folder)]
    read = time.monotonic()
    _download(run)
    (task,) = run.data.tasks.values()
    task.require("test")  # A race is wasted if its winner cannot be tested.
    rows = len(task.train) if run.settings.trains else 0
    server = getattr(run.system, "server", None)
    is_fetched = run.system is None and task.settings.data == "official"
    return Plan(
        rows=rows,
        available=len(task.pools[task.learn_from]),
        work=rows * getattr(run.settings, "epochs", 1),
        test_rows=len(task.pools["test"]),
        answers=len(task.test),
        tokens=server.tokens([task]) if server else None,
        seconds=read - start,
        download_seconds=time.monotonic() - (start if is_fetched else read),
    )


def combine(finalists: list[Trial], folder: Path) -> list[Trial]:
    from benchmarks.choice.combinations import combinations

    return list(combinations(finalists, folder))


def carry_out(seconds: float) -> None:
    """Gives up early if the pace of training shows that it would take longer than `seconds`."""
    from lightning import Callback, Trainer

    from benchmarks.runs.watchers import Watchers

    deadline = time.monotonic() + seconds

    class Pace(Callback):
        def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
            if trainer.global_step == 1:  # The first step also pays for warming up.
                self.start = time.monotonic()
            elif trainer.global_step > PACE_STEPS:
                pace = (time.monotonic() - self.start) / (trainer.global_step - 1)
                if time.monotonic() + pace * (trainer.estimated_stepping_batches - trainer.global_step) > deadline:
                    raise UserError("Its training would outlast the budget.")

    run = _planned.pop()
    run.watchers = Watchers([Pace()])
    run.carry_out()


def latency(folder: Path) -> dict[str, float]:
    """Gives the milliseconds in which a run's system answers a single row."""
    import numpy as np
    from lightning import Callback

    from benchmarks.runs.folder import Results
    from benchmarks.runs.reopen import reopened
    from datamodules.examples import Example
    from datamodules.module import Step
    from lit_modules.trainer import trainer_for

    results = Results(folder)
    system = reopened(results)
    (task,) = system.tasks.values()
    if hasattr(task, "test"):
        examples = task.test.take(range(min(LATENCY_ROWS, len(task.test))))
    else:
        samples = zip(range(LATENCY_ROWS), results.samples(), strict=False)
        examples = [Example(task.name, sample["id"], "", sample["inputs"], [], None) for _, sample in samples]
    seconds = []

    class Stopwatch(Callback):
        def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.start)

    system.describe_items(task, examples, must_have_photos=False)
    system.optimize_for_inference()
    with trainer_for(system.settings, Stopwatch()) as trainer:
        trainer.predict(system, iter([Step(0, [example]) for example in [examples[0], *examples]]))
    return {f"p{share}": float(np.percentile(seconds[1:], share)) * 1000 for share in (50, 95)}
