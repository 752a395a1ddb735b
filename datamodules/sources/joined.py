"""A table of judgements whose products and queries lie in tables of their own."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from datamodules.errors import UserError
from datamodules.files.tables import Cells, Table

UNJOINED = "(unjoined)"
"""The cell in which a row says why it could not be joined."""


class Lookup:
    def __init__(self, table: Table, its_key: str, key: str, fields: Mapping[str, str], reason: str) -> None:
        """A row's column `key` names a row of `table` by `its_key`. `fields` gives that table's column for a field."""
        self.table = table
        self.its_key = its_key
        self.key = key
        self.reason = reason
        self.fields = {field: column for field, column in fields.items() if column in table.columns()}
        if not self.fields:
            wanted = " or ".join(dict.fromkeys(fields.values()))
            raise UserError(f"{table.path} has no column {wanted}. Rename one, or name it with `columns`.")

    @cached_property
    def rows(self) -> dict[str, Cells]:
        rows: dict[str, Cells] = {}
        for number, cells in self.table:
            id_ = str(cells[self.its_key])
            row = {field: cells.get(column, "") for field, column in self.fields.items()}
            if id_ and rows.setdefault(id_, row) != row:
                raise self.table.error(number, f"an earlier row has the id '{id_}' and other content. Keep one.")
        return rows


class JoinedTable(Table):
    """A column that the table has itself goes before that of a lookup."""

    def __init__(self, table: Table, lookups: Sequence[Lookup]) -> None:
        self.lookups = lookups
        self.needed = set(table.required)
        supplied = {field for lookup in lookups for field in lookup.fields}
        required = [name for name in table.required if name not in supplied]
        super().__init__(table.path, table.spellings, required, table.encoding)
        self.objects = table.objects

    def places(self, header: Sequence[Any]) -> dict[str, int] | None:
        found = super().places(header)
        return None if found is None or self._unkeyed(set(found)) else found

    def _unkeyed(self, found: set[str]) -> list[str]:
        return [
            lookup.key
            for lookup in self.lookups
            if lookup.key not in found and self.needed & lookup.fields.keys() - found
        ]

    def lacking(self, headers: Any) -> UserError:
        keys = [lookup.key for lookup in self.lookups if self.needed & lookup.fields.keys()]
        return Table(self.path, self.spellings, [*self.required, *keys], self.encoding).lacking(headers)

    def __iter__(self) -> Iterator[tuple[int, Cells]]:
        for number, cells in super().__iter__():
            for lookup in self.lookups:
                absent = lookup.fields.keys() - cells.keys()
                if not absent or lookup.key not in cells:
                    continue
                row = lookup.rows.get(str(cells[lookup.key]), {})
                if not row and absent & self.needed:
                    cells[UNJOINED] = lookup.reason
                for field in absent:
                    cells[field] = row.get(field, "")
                    self.headers.setdefault(field, lookup.table.headers[lookup.fields[field]])
            yield number, cells
