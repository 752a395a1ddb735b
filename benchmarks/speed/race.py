"""One job for every contender, each in a fresh process."""

import multiprocessing
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby, product
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, TypeVar

from benchmarks.console import note, quiet_libraries
from benchmarks.runs.run import Run
from benchmarks.settings import RunSettings
from benchmarks.speed import contenders
from benchmarks.speed.ceiling import ceiling
from benchmarks.speed.contenders import Job, Outcome
from datamodules.errors import UserError
from lit_modules.llm.module import LanguageModel

HEADER = ["tool", "setting", "seconds", "times ours", "whole process", "peak MB", "same answers", "of ceiling"]
OURS = "aislebench"
Result = TypeVar("Result")
Contender = Callable[[Job, Path], Outcome]


def _job(settings: RunSettings, folder: Path) -> Job:
    run = Run(settings, folder / "unused")
    system, (task, *others) = run.system, run.data.tasks.values()
    if others or not isinstance(system, LanguageModel) or not run.base or settings.load_in_8bit:
        raise UserError("The speed benchmark takes one task and an unquantised causal model.")
    system.prepare(run.base)
    if settings.adapter:
        system.restore(Path(settings.adapter))
    system.export(folder / "model")

    examples = list(task.train if settings.trains else task.test)
    prompts, limits = system.encode(task, examples)
    # lm-eval batches only requests of one limit, so every row gets the largest, ours too.
    tasks = settings.tasks | {task.name: task.settings.model_copy(update={"max_new_tokens": max(limits), "floors": []})}
    tokenizer, encoder = system.encoder.tokenizer, system.encoder
    answers = [
        tokenizer.decode(tokens[: max(limits)]).strip() for tokens in encoder.answers(list(map(task.answer, examples)))
    ]
    return Job(
        run.settings.model_copy(update={"tasks": tasks, "constrained": bool(task.format.options(examples[0].fields))}),
        folder / "model",
        [prompt.text for prompt in prompts],
        answers,
        task.format.options(examples[0].fields),
        encoder.lead,
        tokenizer.decode([encoder.end]),
        max(limits),
        ceiling(system.backbone.model.device, system.backbone.model.dtype),
    )


def _field(job: Job, batch_sizes: Sequence[int]) -> Iterator[tuple[str, str, Contender]]:
    """Each contender's family and setting."""
    yield OURS, "Python", contenders.ours
    yield "aislebench command", "", contenders.our_command
    if job.settings.trains:
        yield "TRL defaults", "", contenders.trl
        for attention, loss in product(("sdpa", "eager"), ("chunked_nll", "nll")):
            lean = partial(contenders.trl, gradient_checkpointing=False, attention=attention, loss_type=loss)
            for size in (size for size in (1, 2, 4, 8) if job.settings.batch_size % size == 0):
                yield "TRL tuned", f"{attention}, {loss}, {size} at once", partial(lean, rows_at_once=size)
            yield "TRL tuned", f"{attention}, {loss}, packing", partial(lean, rows_at_once=1, packing=True)
        return
    ways = {"generation": contenders.lm_eval_generation} | (
        {"log-likelihood": contenders.lm_eval_likelihood} if job.options else {}
    )
    for (name, way), attention, size in product(ways.items(), ("sdpa", "eager"), batch_sizes):
        yield f"lm-eval {name}", f"{attention}, batch {size}", partial(way, batch_size=size, attention=attention)


def _apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """In a fresh process, so that nobody inherits another's memory, caches or environment."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_quietly, function, *arguments).result()


def _quietly(function: Callable[..., Result], *arguments: Any) -> Result:
    with quiet_libraries():
        return function(*arguments)


def _timed(contender: Contender, job: Job, scratch: Path) -> tuple[Outcome, float]:
    """With the seconds of the whole process, start-up and loading included."""
    start = time.perf_counter()
    outcome = contender(job, scratch) if contender is contenders.our_command else _apart(contender, job, scratch)
    return outcome, time.perf_counter() - start


def race(settings: RunSettings, batch_sizes: Sequence[int], repeats: int, only: str = "") -> list[list[str]]:
    """Rows under HEADER. The first round finds each family's best setting, and these then take turns."""
    with TemporaryDirectory() as folder:
        job = _apart(_job, settings, Path(folder))

        def attempt(family: str, setting: str, contender: Contender) -> tuple[Outcome, float]:
            timing = _timed(contender, job, Path(mkdtemp(dir=folder)))
            note(f"{family} {setting}: {timing[0].seconds:.1f} s")
            return timing

        field = [own for own in _field(job, batch_sizes) if own[0] == OURS or re.search(only, f"{own[0]} {own[1]}")]
        timings = {own: [attempt(*own)] for own in field}
        families = groupby(field, key=lambda own: own[0])
        best = [min(rivals, key=lambda own: timings[own][0][0].seconds) for _, rivals in families]
        for own in best * (repeats - 1):
            timings[own].append(attempt(*own))
    return [_row(*own[:2], timings[own], timings[best[0]]) for own in best]


def _row(
    family: str, setting: str, timings: list[tuple[Outcome, float]], ours: list[tuple[Outcome, float]]
) -> list[str]:
    seconds, our_seconds = (median(outcome.seconds for outcome, _ in own) for own in (timings, ours))
    same = [
        mine.strip() == theirs.strip()
        for decoding, outputs in timings[0][0].outputs.items()
        for mine, theirs in zip(ours[0][0].outputs[decoding], outputs, strict=True)
    ]
    shares = [outcome.ceiling_share for outcome, _ in timings if outcome.ceiling_share]
    return [
        *(
            family,
            setting,
            f"{seconds:.1f}",
            f"{seconds / our_seconds:.2f}",
            f"{median(whole for _, whole in timings):.1f}",
        ),
        f"{max(outcome.peak_memory_mb for outcome, _ in timings):,.0f}",
        f"{mean(same):.1%}" if same and family != OURS else "",
        f"{median(shares):.0%}" if shares else "",
    ]
