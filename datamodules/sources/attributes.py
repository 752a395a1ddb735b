"""Products with their attributes, as one object or as a column each."""

import ast
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.tables import Cell, Cells, Table, header_key
from datamodules.formats.attributes import Values, value_key, values_of
from datamodules.sources.columns import SPELLINGS, SPLITS, listed, text
from datamodules.sources.layout import Layout, TableRow, commonest_spellings
from datamodules.sources.table import TableSource

COLUMN = "attribute "
"""Begins our name for an attribute's own column."""
NO_ATTRIBUTES = ("description", "photo", "locale", "time", "bullets", "url", "link", "prediction", "confidence")
MIN_CATEGORY_ROWS = 10
"""The attributes of a smaller category would tell too much about its few products, so it may have any."""


def _decoded(cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return ast.literal_eval(cell)  # This is how pandas saves a dictionary.
    return None


class AttributedProducts(Layout):
    targets = ("attributes", "attribute_values", "specs", "specifications")
    optional = may_lack = ("category",)
    subject = "title"

    def spellings(self) -> dict[str, Sequence[str]]:
        return super().spellings() | {"category": ("product_category", "product_type", "product_class")}

    def table(self, path: Path, required: Sequence[str], more: dict[str, Sequence[str]] | None = None) -> Table:
        table = super().table(path, required, more)
        table.objects |= {"target", "prediction"}
        return table

    def labelled_table(self, path: Path) -> Table:
        table = self.table(path, self.required)
        if "target" in table.columns():
            return super().labelled_table(path)
        for name in self.settings.format.labels or self._attribute_headers(table):
            table.spellings[COLUMN + name] = [name]
        self.check_columns(table)
        if not any(name.startswith(COLUMN) for name in table.spellings):
            raise UserError(f"{path} has no column `attributes`, nor a column for each attribute. Add them.")
        return table

    def _attribute_headers(self, table: Table) -> list[str]:
        others = [header for name in NO_ATTRIBUTES for header in (name, *SPELLINGS.get(name, ()))]
        taken = {"", *map(header_key, [*others, *table.headers.values()])}
        return [header.strip() for header in table.all_headers() if header_key(header) not in taken]

    def rows(self, table: Table) -> Iterator[TableRow]:
        for number, cells in table:
            if "target" not in cells:
                values = {name: listed(cell, r"\s\|\s") for name, cell in cells.items() if name.startswith(COLUMN)}
                found = {name.removeprefix(COLUMN): texts for name, texts in values.items() if texts}
                cells["target"] = json.dumps(found) if found else ""
            yield TableRow([number], cells)

    def prediction_of(self, fields: Fields, cell: Cell) -> Values:
        values = values_of(_decoded(text(cell)))
        return {self.spelt.get(value_key(name), name): texts for name, texts in sorted(values.items())}

    def target_of(self, fields: Fields, cell: Cell) -> Values:
        values = self.prediction_of(fields, cell)
        for name in values:
            if value_key(name) not in self.spelt:
                raise ValueError(f"'{name}' is none of the task's attributes. Mend it, or add it to format.labels.")
        return dict(sorted(values.items()))

    def _names(self, table: Table, row: TableRow) -> list[str]:
        try:
            return list(self.prediction_of({}, row.cells["target"])) if row.cells["target"] else []
        except ValueError as error:
            raise table.error(row.numbers[0], str(error)) from None

    def found_in(self, path: Path) -> dict[str, Any]:
        table = self.labelled_table(path)
        counts = Counter[str]()
        rows = Counter[str]()
        by_category = defaultdict[str, set[str]](set)
        for row in self.rows(table):
            names = self._names(table, row)
            counts.update(names)
            if (category := _category(row.cells)) and SPLITS.get(text(row.cells.get("split")).lower()) != "test":
                rows[category] += bool(names)
                by_category[category].update(map(value_key, names))
        labels = commonest_spellings(counts)
        lists = {
            category: [label for label in labels if value_key(label) in by_category[category]]
            for category in sorted(rows)
            if rows[category] >= MIN_CATEGORY_ROWS
        }
        return {"format": {"labels": labels, "by_category": lists}}


def _category(cells: Cells) -> str:
    return value_key(text(cells.get("category")))


class ProductAttributes(TableSource):
    as_table = "datamodules.sources.attributes:AttributedProducts"
    demo_table = "attributes.jsonl"
