"""What `lightning data` says of a task."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from benchmarks.report.terminal import account_lines, grid, rows_line
from benchmarks.settings import RunSettings
from datamodules.classes import named_class
from datamodules.splits import SPLITS
from datamodules.task import Task
from datamodules.whole_catalogue import is_unlisted, with_target
from lit_modules.methods import BUILT_IN

MAX_LISTED_LABELS = 20


def data_report(task: Task, settings: RunSettings) -> Iterator[Any]:
    summary = task.summary()
    rows = []
    for split in SPLITS:
        pool = task.pools[split]
        counts = (len(pool), pool["group"].nunique(), summary[split]["used"])
        labels = pool["label"].value_counts() if "label" in pool else {}
        listed = ", ".join(f"{label} {count:,}" for label, count in islice(labels.items(), MAX_LISTED_LABELS))
        rows.append([split, *map(_written, counts), listed if len(labels) <= MAX_LISTED_LABELS else f"{len(labels):,}"])
    yield f"{task.name} on {task.settings.data}"
    yield grid(["split", "rows", "groups", "used", "labels"], rows)
    yield from account_lines(summary)
    yield rows_line(summary)
    if figures := task.source.statistics(task.test.column("group")):
        yield grid(list(figures[0]), (list(map(_written, row.values())) for row in figures))
    for path in task.catalogue.tensors.values() if task.has_items else ():
        from datamodules.files.tensors import read_vectors

        yield f"{path.name}: {read_vectors(path, len(task.catalogue.ids)).shape[1]} wide"
    example = (task.train if settings.trains and len(task.train) else task.test).take([0])[0]
    if is_unlisted(example):
        example = with_target(task.catalogue, example)
        yield "\nA language model gets a shortlist of the catalogue. The target alone stands for it here."
    yield "\nA prompt and its answer, before any cut:\n"
    # Importing a system takes seconds, so it is asked only where it may word its prompts in a way of its own.
    is_plain = settings.module in BUILT_IN and settings.kind != "fused"
    yield f"{task.preview(example) if is_plain else named_class(settings.module).preview(task, example)}\n"


def _written(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
