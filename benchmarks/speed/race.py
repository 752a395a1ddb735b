"""One job for every contender, each in a process of its own."""

import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import groupby, product
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple, TypeVar

from benchmarks.console import note
from benchmarks.libraries import as_program, library_call
from benchmarks.runs.run import Run
from benchmarks.settings import RunSettings
from benchmarks.speed import contenders
from benchmarks.speed.breakdown import breakdown
from benchmarks.speed.ceiling import ceiling
from benchmarks.speed.contenders import Job, Outcome
from datamodules.errors import UserError
from lit_modules.llm.module import LanguageModel

HEADER = ["tool", "setting", "seconds", "times ours", "start to finish", "peak MB", "agreement", "of ceiling"]
OURS = "aislebench"
LM_EVAL = "lm_eval.models.huggingface"
TRL = "trl.trainer.sft_trainer"
Result = TypeVar("Result")


class Entry(NamedTuple):
    tool: str
    setting: str
    contender: Callable[[Job, Path], Outcome]
    imports: str
    """What the tool's start-up loads. Nothing, if the contender starts a program of its own."""

    def __str__(self) -> str:
        return f"{self.tool} {self.setting}".strip()


def _job(settings: RunSettings, folder: Path) -> Job:
    run = Run(settings, folder / "unused")
    system = run.system
    task, *others = run.data.tasks.values()
    if others or not isinstance(system, LanguageModel) or not run.base or system.settings.load_in_8bit:
        raise UserError("The speed benchmark takes one task and an unquantised causal model.")
    run.load_method()
    system.export(folder / "model")

    examples = list(task.train if settings.trains else task.test)
    prompts, limits = system.encode(task, examples)
    # lm-eval batches only requests of one limit, so every row gets the largest, ours too. No peer has `no_repeat`.
    alike: dict[str, Any] = {"max_new_tokens": max(limits), "floors": [], "no_repeat": None}
    tasks = settings.tasks | {task.name: task.settings.model_copy(update=alike)}
    tokenizer = system.tokenizer.stock
    encoder = system.tokenizer
    answers = [
        tokenizer.decode(tokens[: max(limits)]).strip() for tokens in encoder.answers(list(map(task.answer, examples)))
    ]
    return Job(
        run.settings.model_copy(update={"tasks": tasks, "constrained": bool(task.format.options(examples[0].fields))}),
        folder / "model",
        [prompt.text for prompt in prompts],
        answers,
        task.format.options(examples[0].fields),
        encoder.answer_prefix,
        tokenizer.decode([encoder.end]),
        max(limits),
        ceiling(system.backbone.model.device, system.backbone.model.dtype),
        sorted(encoder.ends),
    )


def _field(job: Job, batch_sizes: Sequence[int], openvino: str | None) -> Iterator[Entry]:
    yield Entry(OURS, "Python", contenders.ours, "benchmarks.runs.run")
    yield Entry(f"{OURS} command", "", contenders.our_command, "")
    if job.settings.trains:
        yield Entry("TRL defaults", "", contenders.trl, TRL)
        for attention, loss in product(("sdpa", "eager"), ("chunked_nll", "nll")):
            lean = partial(contenders.trl, gradient_checkpointing=False, attention=attention, loss_type=loss)
            ways = {
                f"{n} at once": partial(lean, rows_at_once=n) for n in (1, 2, 4, 8) if job.training.batch_size % n == 0
            }
            for name, way in (ways | {"packing": partial(lean, rows_at_once=1, packing=True)}).items():
                yield Entry("TRL tuned", f"{attention}, {loss}, {name}", way, TRL)
        return
    for tokens in (256, 512, 2048) if openvino else ():
        way = partial(contenders.openvino, python=str(openvino), batch_tokens=tokens)
        yield Entry("OpenVINO GenAI", f"{tokens} tokens a batch", way, "")
    kinds = {"generation": contenders.lm_eval_generation} | (
        {"log-likelihood": contenders.lm_eval_likelihood} if job.options else {}
    )
    for (name, kind), attention, size in product(kinds.items(), ("sdpa", "eager"), batch_sizes):
        way = partial(kind, batch_size=size, attention=attention)
        yield Entry("lm-eval", f"{name}, {attention}, batch {size}", way, LM_EVAL)


def _apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """In a new process, so that nobody inherits another's memory or caches. Only the imports are done beforehand."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "peft", LM_EVAL, TRL])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_quietly, function, *arguments).result()


def _quietly(function: Callable[..., Result], *arguments: Any) -> Result:
    as_program()
    with library_call():
        return function(*arguments)


@cache
def _import_seconds(modules: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import os, {modules}; os._exit(0)"], capture_output=True, check=True)
    return time.perf_counter() - start


def _attempt(entry: Entry, job: Job, folder: str) -> Outcome:
    scratch = Path(mkdtemp(dir=folder))
    start = time.perf_counter()
    outcome = _apart(entry.contender, job, scratch) if entry.imports else entry.contender(job, scratch)
    outcome.whole_seconds = time.perf_counter() - start + (_import_seconds(entry.imports) if entry.imports else 0)
    note(f"{entry}: {outcome.seconds:.1f} s")
    return outcome


def race(
    settings: RunSettings, batch_sizes: Sequence[int], repeats: int, only: str, once: str, openvino: str | None
) -> list[list[str]]:
    """Rows under HEADER. The first round finds each tool's best setting, and these then take turns."""
    with TemporaryDirectory() as folder:
        job = _apart(_job, settings, Path(folder))
        field = [
            entry for entry in _field(job, batch_sizes, openvino) if entry.tool == OURS or re.search(only, str(entry))
        ]
        if openvino and not settings.trains:
            contenders.export_for_openvino(job, openvino)
        outcomes = {entry: [_attempt(entry, job, folder)] for entry in field}
        tools = groupby(field, key=lambda entry: entry.tool)
        best = [min(rivals, key=lambda entry: outcomes[entry][0].seconds) for _, rivals in tools]
        for entry in [entry for entry in best if not (once and re.search(once, str(entry)))] * (repeats - 1):
            outcomes[entry].append(_attempt(entry, job, folder))
    return [_row(entry, outcomes[entry], outcomes[best[0]]) for entry in best]


def our_breakdown(settings: RunSettings) -> list[list[str]]:
    """Of the job that `race` would give."""
    with TemporaryDirectory() as folder:
        return _apart(breakdown, _apart(_job, settings, Path(folder)).settings)


def _agreement(theirs: Outcome, ours: Outcome) -> str:
    if theirs.loss is not None:
        return f"loss {theirs.loss:.2f}"
    same = [
        first.strip() == second.strip()
        for decoding, outputs in theirs.outputs.items()
        for first, second in zip(ours.outputs[decoding], outputs, strict=True)
    ]
    return "" if theirs is ours else f"{mean(same):.1%}"


def _row(entry: Entry, outcomes: list[Outcome], ours: list[Outcome]) -> list[str]:
    seconds, our_seconds = (median(outcome.seconds for outcome in repeats) for repeats in (outcomes, ours))
    shares = [outcome.ceiling_share for outcome in outcomes if outcome.ceiling_share]
    return [
        entry.tool,
        entry.setting,
        f"{seconds:.1f}",
        f"{seconds / our_seconds:.2f}",
        f"{median(outcome.whole_seconds for outcome in outcomes):.1f}",
        f"{max(outcome.peak_memory_mb for outcome in outcomes):,.0f}",
        _agreement(outcomes[0], ours[0]),
        f"{median(shares):.0%}" if shares else "",
    ]
