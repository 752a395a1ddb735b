"""A user's table, row by row, under our names for its columns. Every cell is text or a list of texts."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from datamodules.errors import UserError
from datamodules.files.table_formats import READERS, Record, RowError

MAX_BYTES = 8 * 2**30
MAX_COLUMNS = 2000
Cell = str | list[str]
Cells = dict[str, Cell]


def header_key(name: object) -> str:
    """Gives one key for `Customer ID`, `customer_id` and `CustomerID`."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


class Table:
    def __init__(
        self, path: Path, spellings: Mapping[str, Sequence[str]], required: Sequence[str], encoding: str | None = None
    ) -> None:
        """`spellings` gives, for each column that we can use, the headers that it may have, the best first."""
        self.path = path
        self.spellings = {name: list(headers) for name, headers in spellings.items()}
        self.required = list(required)
        self.encoding = encoding
        self.headers: dict[str, str] = {}
        """By our name of a column, the header that it was found under. It is filled as rows are read."""
        self.objects: set[str] = set()
        """The columns whose cells may be objects, which are given as JSON."""
        if path.suffix.lower() not in READERS:
            raise UserError(f"{path} is not a table that can be read. Save it as one of: {', '.join(READERS)}.")
        if not path.is_file():
            raise UserError(f"There is no file {path}. Check the path.")
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than 8 GB, the limit for a table. Pass a part of it.")

    def error(self, row: int, cause: str) -> UserError:
        return UserError(f"{self.path}, row {row}: {cause}")

    def records(self, every_column: bool = True) -> Iterator[Record]:
        """Gives each row that is not empty, as the file has it."""
        found = False
        try:
            for record in READERS[self.path.suffix.lower()](self, every_column):
                # One column with nothing in it is a row all the same, and `predict` must give it back.
                if len(record.values) == 1 or any(map(cell_text, record.values)):
                    found = True
                    yield record
        except RowError as error:
            raise self.error(*error.args) from error
        if not found:
            raise UserError(f"{self.path} has no rows. Add some.")

    def __iter__(self) -> Iterator[tuple[int, Cells]]:
        """Gives each row's number in the file and its cells. A column that the file lacks has no key."""
        header: Sequence[str] | None = None
        places: dict[str, int] = {}
        for number, row_header, values in self.records(every_column=False):
            if row_header is not header and row_header != header:
                header = row_header
                places = self._required_places(number, header)
            yield (
                number,
                {
                    name: value.strip() if type(value := values[place]) is str else self._cell(number, name, value)
                    for name, place in places.items()
                },
            )

    def columns(self) -> dict[str, str]:
        """Gives the headers that were found, at the cost of reading one row."""
        next(iter(self))
        return self.headers

    def all_headers(self) -> list[str]:
        """Reads every row, since those of JSON Lines need not have the same keys."""
        return list(dict.fromkeys(header for record in self.records() for header in record.header))

    def _required_places(self, number: int, header: Sequence[str]) -> dict[str, int]:
        places = self.places(header)
        if places is None:
            raise self.error(number, str(self.lacking([header])).replace(str(self.path), "it", 1))
        self.headers |= {name: header[place].strip() for name, place in places.items()}
        return places

    def _cell(self, number: int, name: str, value: Any) -> Cell:
        if name in self.objects and isinstance(value, dict | list):
            is_map = isinstance(value, list) and all(isinstance(pair, tuple) for pair in value)  # Parquet has these.
            return json.dumps(dict(value) if is_map else value, default=str)
        if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(x, list | dict) for x in value)):
            raise self.error(number, f"'{name}' is nested. A cell may hold text, a number or a list of those.")
        return list(map(cell_text, value)) if isinstance(value, list) else cell_text(value)

    def places(self, header: Sequence[Any]) -> dict[str, int] | None:
        """Gives the place of each of our columns, or None if a required one is missing."""
        keys = list(map(header_key, header))
        found = {}
        for name, headers in self.spellings.items():
            if key := next((key for key in map(header_key, headers) if key in keys), None):
                found[name] = keys.index(key)
        if not found or not set(self.required) <= found.keys():
            return None
        if len(keys) > MAX_COLUMNS:
            raise UserError(f"{self.path} has more than {MAX_COLUMNS:,} columns, the limit. Remove those not needed.")
        if twice := [str(header[place]).strip() for place in found.values() if keys.count(keys[place]) > 1]:
            raise UserError(f"{self.path} has two columns named '{twice[0]}'. Rename one.")
        return found

    def lacking(self, headers: Iterable[Sequence[Any]]) -> UserError:
        """Names what is missing from the line that comes nearest to being the header."""

        def missing(header: Sequence[Any]) -> list[str]:
            keys = set(map(header_key, header))
            return [name for name in self.required if keys.isdisjoint(map(header_key, self.spellings[name]))]

        header = min(headers, key=lambda line: (len(missing(line)), len(line) < 2), default=())
        name = next(iter(missing(header) or self.spellings))
        return UserError(
            f"{self.path} has no column {' or '.join(map(repr, self.spellings[name]))}. "
            f"It has: {', '.join(str(cell)[:40] for cell in header[:30]) or 'none'}. "
            f"Rename one, or name it with --set columns.{name}=HEADER."
        )


def cell_text(value: Any) -> str:
    if value is None or value != value:  # NaN
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
