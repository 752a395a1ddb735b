"""Whole commands on files of the official sizes, with a tiny model, so that the data's cost stands alone."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.speed import large_files
from datamodules.errors import UserError
from datamodules.files.cache import atomic

HEADER = ["work", "seconds", "peak MB"]
TRAIN = "run benchmark --profile smoke --train-size 5000 --limit 1000 --task"
TEST = "run benchmark --profile smoke --task esci --method zero-shot --limit"


def timed(command: list[str], cache: str, until: str | None = None) -> list[str]:
    """To the command's end, or until a file appears that matches `until`."""
    with TemporaryDirectory() as folder:
        start = time.perf_counter()
        peak = 0
        variables = os.environ | {"AISLEBENCH_CACHE": cache}
        process = psutil.Popen(
            [sys.executable, *command], cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        while process.poll() is None and not (until and any(Path(folder).glob(until))):
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        if process.poll() is None:
            process.kill()
        if (error := process.communicate()[1]) and process.returncode > 0:
            raise UserError(f"{' '.join(command)} failed:\n{error.decode()}")
    return [f"{seconds:.1f}", f"{peak / 2**20:,.0f}"]


def scale_rows(folder: Path, share: float) -> Iterator[list[str]]:
    """The files are written into `folder`, unless they are there."""
    for name in ("esci", "amasum", "amazon", "spotify"):
        if not (folder / name).exists():
            with atomic(folder / name) as draft:
                draft.mkdir()
                getattr(large_files, name)(draft, share)

    def command(words: str, data: str) -> list[str]:
        return ["-m", "benchmarks", *words.split(), "--data", str((folder / data).resolve())]

    with TemporaryDirectory() as cache:
        run = partial(timed, cache=cache)
        smoke = ["-m", "benchmarks", "run", "benchmark", "--task", "esci", "--profile", "smoke"]
        run(smoke)  # Builds the demo shop and the tiny model.
        rounds = [(run(["-c", "import lightning, transformers, peft"]), run(smoke)) for _ in range(3)]
        for name, timings in zip(
            ("import lightning, transformers and peft", "a smoke run"), zip(*rounds, strict=True), strict=True
        ):
            yield [f"{name}, the median of three", *sorted(timings, key=lambda row: float(row[0]))[1]]
        for task, data in (
            ("esci", "esci"),
            ("descriptions", "esci"),
            ("amasum", "amasum"),
            ("rerank --method per-candidate --model random:llama", "amazon"),
        ):
            for turn in ("first", "second"):
                yield [
                    f"{task.split()[0]}: to the first training step, {turn} time",
                    *run(command(f"{TRAIN} {task}", data), until="checkpoints/*.resume"),
                ]
        yield ["spotify: lightning data", *run(command("data --task bundles", "spotify"))]
        for rows in (round(2000 * share), round(20_000 * share)):
            yield [f"esci: score {rows:,} pairs", *run(command(f"{TEST} {rows}", "esci"))]
