"""One job for every contender, each in a fresh process."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, TypeVar

from benchmarks.console import note, quiet_libraries
from benchmarks.runs.run import Run
from benchmarks.settings import RunSettings
from benchmarks.speed import contenders
from benchmarks.speed.contenders import Job, Outcome
from datamodules.errors import UserError
from lit_modules.llm.module import LanguageModel

HEADER = ["tool", "seconds", "times ours", "peak MB", "same answers"]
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
        run.settings.model_copy(update={"tasks": tasks}),
        folder / "model",
        [prompt.text for prompt in prompts],
        answers,
        task.format.options(examples[0].fields),
        encoder.lead,
        tokenizer.decode([encoder.end]),
        max(limits),
    )


def _field(job: Job, batch_sizes: Sequence[int]) -> Iterator[tuple[str, Contender]]:
    yield "aislebench", contenders.ours
    if job.settings.trains:
        yield "TRL, defaults", contenders.trl
        yield "TRL, no gradient checkpointing", partial(contenders.trl, gradient_checkpointing=False)
        return
    for size in batch_sizes:
        yield f"lm-eval generation, batch {size}", partial(contenders.lm_eval_generation, batch_size=size)
    for size in batch_sizes if job.options else ():
        yield f"lm-eval log-likelihood, batch {size}", partial(contenders.lm_eval_likelihood, batch_size=size)


def _apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """In a fresh process, so that nobody inherits another's memory, caches or environment."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_quietly, function, *arguments).result()


def _quietly(function: Callable[..., Result], *arguments: Any) -> Result:
    with quiet_libraries():
        return function(*arguments)


def race(settings: RunSettings, batch_sizes: Sequence[int], repeats: int) -> list[list[str]]:
    """Rows under HEADER. The contenders take turns, and each gets the median of its times."""
    outcomes: dict[str, list[Outcome]] = {}
    with TemporaryDirectory() as folder:
        job = _apart(_job, settings, Path(folder))
        for name, contender in list(_field(job, batch_sizes)) * repeats:
            outcome = _apart(contender, job, Path(mkdtemp(dir=folder)))
            outcomes.setdefault(name, []).append(outcome)
            note(f"{name}: {outcome.seconds:.1f} s")
    seconds = {name: median(outcome.seconds for outcome in own) for name, own in outcomes.items()}
    rows = []
    for name, (first, *_) in outcomes.items():
        same = [
            ours.strip() == theirs.strip()
            for decoding, outputs in first.outputs.items()
            for ours, theirs in zip(outcomes["aislebench"][0].outputs[decoding], outputs, strict=True)
        ]
        agreement = f"{mean(same):.1%}" if same and name != "aislebench" else ""
        ratio, peak = seconds[name] / seconds["aislebench"], max(outcome.peak_memory_mb for outcome in outcomes[name])
        rows.append([name, f"{seconds[name]:.1f}", f"{ratio:.2f}", f"{peak:,.0f}", agreement])
    return rows
