"""Which headers of a user's table mean what, and how cells are read."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from datamodules.errors import unknown
from datamodules.files.tables import Cell, Table, header_key
from datamodules.sources.cleaning import one_line

SPELLINGS = {
    "id": ("example_id",),
    "item": ("product_id", "item_id", "parent_asin", "asin", "sku"),
    "title": ("product_title", "product_name", "name", "product"),
    "brand": ("product_brand",),
    "color": ("product_color", "colour"),
    "bullets": ("product_bullet_point", "bullet_points", "bullet_point"),
    "description": ("product_description",),
    "locale": ("product_locale",),
    "reviews": ("review", "review_text", "customer_reviews", "text"),
    "votes": ("helpful_votes",),
    "photo": ("pic", "imUrl", "image", "image_url"),
    "bundle": ("bundle_id", "order_id", "order"),
    "user": ("user_id", "reviewerID", "customer_id", "customer"),
    "time": ("timestamp", "unixReviewTime", "date", "order_date"),
}
SPLITS = {"train": "train", "test": "test", **dict.fromkeys(("validation", "valid", "dev"), "validation")}


def open_table(
    path: Path,
    columns: Mapping[str, str],
    required: Sequence[str],
    optional: Sequence[str],
    more: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    """`columns` maps our names, or the publishers', to the user's headers. `more` adds spellings."""
    spellings = {name: [name, *(more or {}).get(name, ()), *SPELLINGS.get(name, ())] for name in (*required, *optional)}
    meaning = {header_key(own): name for name in reversed(spellings) for own in spellings[name]}
    named = {meaning[header_key(key)]: [header] for key, header in columns.items() if header_key(key) in meaning}
    return Table(path, spellings | named, required)


def check_mapping(columns: Mapping[str, str], *tables: Table) -> None:
    """A misspelt key or header would otherwise pass for a column that is absent."""
    for key, header in columns.items():
        users = [table for table in tables if [header_key(header)] in table.spellings.values()]
        if not users:
            raise unknown("key in `columns`:", key, {name for table in tables for name in table.spellings})
        if len(tables) == 1:
            users[0].required = [
                *users[0].required,
                *(n for n, own in users[0].spellings.items() if own == [header_key(header)]),
            ]


def text(cell: Cell | None) -> str:
    return one_line(" ".join(cell) if isinstance(cell, list) else cell)


def listed(cell: Cell | None, separator: str) -> list[str]:
    """A list, also if it was saved as `["a", "b"]`, or else the text's parts between matches of `separator`."""
    if isinstance(cell, str) and cell.startswith(('["', "['")) and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            # NumPy prints lists without commas, which would read as one long text.
            cell = list(
                ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", cell) if "', " not in cell else cell)
            )
    return list(filter(None, map(one_line, cell if isinstance(cell, list) else re.split(separator, cell or ""))))


def split_of(table: Table, number: int, cell: Cell) -> str:
    if text(cell).lower() not in SPLITS:
        raise table.error(number, f"the split is '{text(cell)}'. Make it one of: {', '.join(SPLITS)}.")
    return SPLITS[text(cell).lower()]
