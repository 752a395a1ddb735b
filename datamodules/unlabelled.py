"""Examples without targets, from a user's table."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from datamodules.catalogue import Catalogue, title_key
from datamodules.errors import UserError
from datamodules.examples import Example, Fields
from datamodules.sources.choose import table_layout
from datamodules.sources.columns import listed, open_table, text
from datamodules.sources.questions import item_fields
from datamodules.task import Task

BETWEEN_IDS = r"[,;|\n]"


def unlabelled(task: Task, path: Path) -> Iterator[Example]:
    """A row without an id gets its place among the rows."""
    for count, (id_, fields) in enumerate(
        _item_rows(task, path) if task.has_items else _text_rows(task, path), start=1
    ):
        yield Example(task.name, id_ or str(count), "", fields, [], None)


def _text_rows(task: Task, path: Path) -> Iterator[tuple[str, Fields]]:
    layout = table_layout(task.settings)
    table = layout.table(path, with_target=False)
    for number, cells in layout.rows(table):
        fields = layout.fields_of(cells)
        if not any(fields.values()):
            raise table.error(number, "there is no text to answer about. Fill or remove the row.")
        yield text(cells.get("id")), fields


def _item_rows(task: Task, path: Path) -> Iterator[tuple[str, Fields]]:
    catalogue = task.catalogue
    table = open_table(
        path,
        {},
        ["items"],
        ["id", "candidates"],
        {"items": ["seeds", "history", "context_ids"], "candidates": ["candidate_ids"]},
    )
    table.spellings["candidates"].reverse()  # Our own output has both columns, and its `candidates` are titles.

    def items(cell: str | list[str] | None) -> list[int]:
        ids = [own for id_ in listed(cell, BETWEEN_IDS) for own in ([id_] if id_ in catalogue.numbers else id_.split())]
        return catalogue.rows(dict.fromkeys(ids))

    for number, cells in table:
        try:
            given, offered = items(cells["items"]), items(cells.get("candidates"))
        except UserError as error:
            raise table.error(number, str(error)) from None
        if not given:
            raise table.error(number, "`items` is empty. Give the ids of at least one item.")
        offered = offered or _shortlist(catalogue, given, task.settings.candidates)
        shown = given if catalogue.histories else given[: task.settings.seed_items]
        yield text(cells.get("id")), item_fields(catalogue, shown, offered)


def _shortlist(catalogue: Catalogue, given: list[int], count: int) -> list[int]:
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
