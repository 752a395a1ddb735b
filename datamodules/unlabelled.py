"""Examples without targets, from a user's table."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.catalogue import Catalogue, title_key
from datamodules.examples import Example, Fields
from datamodules.files.tables import Cell, Cells, Table
from datamodules.sources.choose import table_layout
from datamodules.sources.columns import listed, open_table, text
from datamodules.sources.joined import UNJOINED
from datamodules.sources.questions import item_fields
from datamodules.task import Task

BETWEEN_IDS = r"[,;|\n]"
HISTORY_FIELDS = ("context_ages", "context_counts")


class InputRow(NamedTuple):
    numbers: list[int]
    """The numbers of the file's rows that make up this example."""
    example: Example | None
    fault: str | None = None
    """Why there is no example."""


def input_table(task: Task, path: Path, required: Sequence[str], more: dict[str, Sequence[str]] | None = None) -> Table:
    """Opens a table that may have the task's inputs."""
    if not task.has_items:
        table = table_layout(task.settings).table(path, required, more)
        # A file of ours has our names for the columns, whatever the headers of the run's own table were.
        for name, headers in table.spellings.items():
            table.spellings[name] = list(dict.fromkeys([*headers, name]))
        return table
    spellings = {"items": ["seeds", "history", "context_ids"], "candidates": ["candidate_ids"], **(more or {})}
    optional = ["id", "items", "candidates", *(HISTORY_FIELDS if task.catalogue.repeats else ())]
    table = open_table(path, task.settings, required, optional, spellings, columns={})
    table.spellings["candidates"].reverse()  # Our own output has both columns, and its `candidates` are titles.
    return table


def item_ids(catalogue: Catalogue, cell: Cell | None) -> list[str]:
    return list(dict.fromkeys(_ids_with_repeats(catalogue, cell)))


def _ids_with_repeats(catalogue: Catalogue, cell: Cell | None) -> list[str]:
    parts = listed(cell, BETWEEN_IDS)
    return [id_ for part in parts for id_ in ([part] if part in catalogue.numbers else part.split())]


def unlabelled(task: Task, table: Table) -> Iterator[InputRow]:
    """A row without an id gets its place among the rows."""
    rows = _item_rows(task, table) if task.has_items else _text_rows(task, table)
    for place, (numbers, cells, fields) in enumerate(rows, start=1):
        if isinstance(fields, str):
            yield InputRow(numbers, None, fields)
        else:
            yield InputRow(numbers, Example(task.name, text(cells.get("id")) or str(place), "", fields, [], None))


def _text_rows(task: Task, table: Table) -> Iterator[tuple[list[int], Cells, Fields | str]]:
    layout = table_layout(task.settings)
    for numbers, cells in layout.rows(table):
        fields = layout.fields_of(cells)
        fault = None if layout.has_input(fields) else "without text to answer about"
        yield numbers, cells, str(cells.get(UNJOINED) or fault or "") or fields


def _item_rows(task: Task, table: Table) -> Iterator[tuple[list[int], Cells, Fields | str]]:
    catalogue = task.catalogue
    for number, cells in table:
        given = item_ids(catalogue, cells["items"])
        offered = item_ids(catalogue, cells.get("candidates"))
        if not given:
            yield [number], cells, "without items"
        elif not catalogue.numbers.keys() >= {*given, *offered}:
            yield [number], cells, "with an item that the catalogue lacks"
        elif catalogue.repeats:
            yield [number], cells, _history_fields(task, cells, offered)
        else:
            yield [number], cells, _fields(task, given, offered)


def _fields(task: Task, given: list[str], offered: list[str]) -> Fields | str:
    catalogue = task.catalogue
    count = task.settings.candidates
    context = catalogue.rows(given)
    candidates = catalogue.rows(offered)
    if not candidates and len(context) == len(catalogue.ids):
        return "that have every item already"
    if not candidates and count != "all":
        candidates = shortlist(catalogue, context, count)
    # Against the whole catalogue, an item that was left out of the question could be recommended again.
    shown = context[: task.settings.seed_items] if candidates and not catalogue.histories else context
    return item_fields(catalogue, shown, candidates)


def _history_fields(task: Task, cells: Cells, offered: list[str]) -> Fields | str:
    """An item that is named again was bought again, and stands at its latest place."""
    bought = Counter(reversed(_ids_with_repeats(task.catalogue, cells["items"])))
    given = list(bought)[::-1]
    fields = _fields(task, given, offered)
    if isinstance(fields, str):
        return fields
    fields["context_counts"] = [bought[id_] for id_ in given]
    for name in HISTORY_FIELDS:
        if numbers := [number for part in listed(cells.get(name), BETWEEN_IDS) for number in part.split()]:
            if len(numbers) != len(given) or not all(re.fullmatch("[0-9]{1,9}", number) for number in numbers):
                return f"whose {name} are not one whole number for each item"
            fields[name] = list(map(int, numbers))
    return fields


def shortlist(catalogue: Catalogue, given: list[int], count: int) -> list[int]:
    """The items most often bought with the given ones, and then those with the most similar titles."""
    wanted = np.zeros(len(catalogue.ids), dtype=np.float32)
    wanted[given] = 1
    scores = (catalogue.baskets @ wanted) @ catalogue.baskets + catalogue.tfidf @ catalogue.tfidf[given].mean(0)
    found: dict[str, int] = {}
    for item in np.argsort(-scores, kind="stable"):
        if item not in given:
            found.setdefault(title_key(catalogue.titles[item]), int(item))
        if len(found) == count:
            break
    return list(found.values())
