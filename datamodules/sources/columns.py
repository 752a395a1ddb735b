"""Which headers of a user's table mean what, and how cells are read."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from datamodules.errors import unknown
from datamodules.files.dates import seconds
from datamodules.files.tables import Cell, Table, header_key
from datamodules.settings import TaskSettings
from datamodules.sources.cleaning import one_line

SPELLINGS = {
    "id": ("example_id",),
    "item": ("product_id", "item_id", "parent_asin", "asin", "sku", "stock_code", "lineitem_sku", "product_uid"),
    "query": ("search_term", "search_query", "query_text"),
    "title": ("product_title", "product_name", "item_name", "lineitem_name", "product", "name"),
    "brand": ("product_brand",),
    "color": ("product_color", "colour"),
    "bullets": ("product_bullet_point", "bullet_points", "bullet_point"),
    "description": ("product_description",),
    "locale": ("product_locale",),
    "reviews": ("review", "review_text", "customer_reviews", "text"),
    "votes": ("helpful_votes",),
    "photo": ("pic", "imUrl", "image", "image_url"),
    "order": ("order_id", "order_number", "order_no", "invoice_no", "invoice_id", "invoice", "bundle", "bundle_id"),
    "user": ("user_id", "reviewerID", "customer_id", "customer"),
    "time": ("timestamp", "unixReviewTime", "date", "order_date", "invoice_date", "created_at"),
    "quantity": ("qty", "lineitem_quantity"),
}
VAGUE = {"name", "product", "description", "text"}
"""These headers are not taken for a second column once `columns` has given them a meaning."""
SPLITS = {"train": "train", "test": "test", **dict.fromkeys(("validation", "valid", "dev"), "validation")}


def open_table(
    path: Path,
    settings: TaskSettings,
    required: Sequence[str],
    optional: Sequence[str],
    more: Mapping[str, Sequence[str]] | None = None,
    columns: Mapping[str, str] | None = None,
) -> Table:
    """`columns`, or else the setting, maps our names or the publishers' to the user's. `more` adds spellings."""
    columns = settings.columns if columns is None else columns
    more = dict(more or {})
    if settings.data_version == 1:
        more["title"] = ("product_title", "product_name", "name")
    spellings = {name: [name, *more.get(name, ()), *SPELLINGS.get(name, ())] for name in (*required, *optional)}
    meaning = {header_key(header): name for name in reversed(spellings) for header in spellings[name]}
    meaning |= {header_key(name): name for name in spellings}
    named = {meaning[header_key(key)]: [header] for key, header in columns.items() if header_key(key) in meaning}
    taken = VAGUE & set(map(header_key, columns.values()))
    free = {name: [name, *(h for h in dict.fromkeys(rest) if h not in taken)] for name, (_, *rest) in spellings.items()}
    return Table(path, free | named, required, settings.encoding)


def check_mapping(columns: Mapping[str, str], *tables: Table) -> None:
    """A misspelt key or header would otherwise pass for a column that is absent."""
    for key, header in columns.items():
        readers = [
            (table, name) for table in tables for name, headers in table.spellings.items() if headers == [header]
        ]
        if not readers:
            raise unknown("key in `columns`:", key, {name for table in tables for name in table.spellings})
        if len({table for table, _ in readers}) == 1:
            readers[0][0].required += [name for _, name in readers]


def text(cell: Cell | None) -> str:
    return one_line(" ".join(cell) if isinstance(cell, list) else cell)


def listed(cell: Cell | None, separator: str) -> list[str]:
    """Gives a list, also if it was saved as `["a", "b"]`, or else the text's parts between matches of `separator`."""
    if cell == "[]":
        return []
    if isinstance(cell, str) and cell.startswith(('["', "['", "[null")) and cell.endswith("]"):
        # NumPy prints lists without commas, which would read as one long text.
        literal = cell if "', " in cell else re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", cell)
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            cell = list(json.loads(cell) if "null" in cell and cell[1] != "'" else ast.literal_eval(literal))
    parts = cell if isinstance(cell, list) else re.split(separator, cell or "")
    return list(filter(None, map(one_line, parts)))


def number_in(written: str) -> float | None:
    """Reads a finite number, with a decimal point or a decimal comma."""
    with suppress(ValueError):
        number = float(written.replace(",", ".").replace("_", " "))
        return number if math.isfinite(number) else None
    return None


def split_of(table: Table, number: int, cell: Cell) -> str:
    if text(cell).lower() not in SPLITS:
        raise table.error(number, f"the split is '{text(cell)}'. Make it one of: {', '.join(SPLITS)}.")
    return SPLITS[text(cell).lower()]


def times_of(table: Table, texts: Mapping[str, int], date_format: str | None) -> dict[str, float]:
    """`texts` has a row's number for each text."""
    return seconds(texts, date_format, lambda written, cause: table.error(texts[written], cause))
