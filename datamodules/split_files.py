"""`lightning data --out`: a task's splits as CSV files, on which a shop can train and test its own system."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from datamodules.examples import Example, Examples
from datamodules.files.outputs import check_file, output_file
from datamodules.files.spreadsheets import write_table
from datamodules.splits import SPLITS
from datamodules.task import Task
from datamodules.unlabelled import HISTORY_FIELDS


def write_splits(task: Task, samples: Mapping[str, Examples], folder: Path, force: bool) -> dict[Path, int]:
    """Writes each split whole, unless `samples` has it. Gives the number of rows in each file."""
    names = [*SPLITS, *(["baskets"] if task.has_items else [])]
    for name in names:
        check_file(folder / f"{name}.csv", "data", force)
    columns = list(_row(task, task.test.take([0])[0], "test"))
    counts = {}
    for split in SPLITS:
        examples = samples[split] if split in samples else task.read(task.pools[split].sort_values(["group", "id"]))
        with output_file(folder / f"{split}.csv", "data", force) as draft:
            write_table(draft, ",", columns, (list(_row(task, example, split).values()) for example in examples))
        counts[folder / f"{split}.csv"] = len(examples)
    if task.has_items:
        with output_file(folder / "baskets.csv", "data", force) as draft:
            write_table(draft, ",", ["basket", "item", "title"], _basket_lines(task))
        counts[folder / "baskets.csv"] = task.catalogue.baskets.nnz
    return counts


def _row(task: Task, example: Example, split: str) -> dict[str, Any]:
    if task.has_items:
        inputs = {"items": example.fields["context_ids"], "candidates": example.fields["candidate_ids"]}
        inputs |= {name: example.fields[name] for name in HISTORY_FIELDS if name in example.fields}
    else:
        inputs = {name: value for name, value in example.fields.items() if name != "tokens"}
    target = "label" if task.settings.format.kind == "label" and "label" not in inputs else "target"
    return {"id": example.id, "group": example.group, **inputs, target: example.target, "split": split}


def _basket_lines(task: Task) -> Iterator[list[str]]:
    catalogue = task.catalogue
    for basket, item in zip(*catalogue.baskets.nonzero(), strict=True):
        yield [catalogue.basket_names[basket], catalogue.ids[item], catalogue.titles[item]]
