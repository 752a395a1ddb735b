"""`linear` and `boosted` on an invented table of judged pairs, and on one of ten times the rows."""

import csv
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.runs.folder import Results
from datamodules.errors import UserError

HEADER = ["method", "rows", "CPU seconds", "times the smaller", "peak MB", "micro_f1"]
WORDS = 100_000
PRODUCTS_PER_QUERY = 20
TEST_ROWS = 2_000
LABELS = ("Irrelevant", "Complement", "Substitute", "Exact")


def write_pairs(path: Path, rows: int) -> None:
    """Words follow Zipf's law. A label says how many of the query's three words the title has, with 20% noise."""
    random = np.random.default_rng(0)
    words = np.array(["".join(map(chr, random.integers(97, 123, random.integers(3, 9)))) for _ in range(WORDS)])
    total = rows + TEST_ROWS
    titles = (WORDS ** random.random((total, 12))).astype(int)
    queries = random.integers(WORDS, size=(total // PRODUCTS_PER_QUERY + 1, 3))
    shared = random.integers(4, size=total)
    labels = np.where(random.random(total) < 0.2, random.integers(4, size=total), shared)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["query", "title", "label", "split"])
        for row in range(total):
            query = words[queries[row // PRODUCTS_PER_QUERY]]
            title = " ".join([*query[: shared[row]], *words[titles[row]], f"x{row % 9973}"])
            writer.writerow([" ".join(query), title, LABELS[labels[row]], "test" if row < TEST_ROWS else "train"])


def _run(method: str, table: Path) -> tuple[float, float, float]:
    """Gives the whole command's CPU seconds, its peak megabytes and its score."""
    words = f"run benchmark --task esci --method {method} --train-size all --set floors=[] --out run --data".split()
    with TemporaryDirectory() as folder, Path(folder, "errors").open("w+") as errors:
        command = [sys.executable, "-m", "benchmarks", *words, str(table)]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            raise UserError(f"{method} failed on {table}:\n{errors.read()}")
        score = Results(Path(folder, "run")).method_results[0]["metrics"]["micro_f1"]["value"]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), score


def row_counts(table_rows: int, methods: Sequence[str]) -> Iterator[list[str]]:
    """Gives rows under HEADER."""
    with TemporaryDirectory() as folder:
        tables = {count: Path(folder, f"{count}.csv") for count in (table_rows // 10, table_rows)}
        for count, table in tables.items():
            write_pairs(table, count)
        for method in methods:
            smaller = None
            for count, table in tables.items():
                seconds, megabytes, score = _run(method, table)
                ratio = f"{seconds / smaller:.1f}" if smaller else ""
                smaller = seconds
                yield [method, f"{count:,}", f"{seconds:.0f}", ratio, f"{megabytes:,.0f}", f"{score:.3f}"]
