"""A user's table, row by row, from CSV, TSV, JSON Lines, Parquet or Excel. Every cell is text or a list of texts."""

import csv
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from datamodules.errors import UserError, first_line

MOST_BYTES, LONGEST_ROW, MOST_COLUMNS, HEADER_WITHIN = 8 * 2**30, 2**22, 2000, 50
MOST_SHEET_BYTES = 2**30
Cell = str | list[str]
Numbered = Iterator[tuple[int, dict[str, Any]]]


def header_key(name: object) -> str:
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


class Table:
    def __init__(self, path: Path, spellings: Mapping[str, Sequence[str]], required: Sequence[str]) -> None:
        """`spellings` gives, for each column that we can use, the headers that it may have, the best first."""
        self.path, self.required = path, required
        self.spellings = {name: list(map(header_key, own)) for name, own in spellings.items()}
        if path.suffix.lower() not in READERS:
            raise UserError(f"{path} is not a table that can be read. Save it as one of: {', '.join(READERS)}.")
        if not path.is_file():
            raise UserError(f"There is no file {path}. Check the path.")
        if path.stat().st_size > MOST_BYTES:
            raise UserError(f"{path} is larger than 8 GB, the limit for a table. Pass a part of it.")

    def error(self, row: int, cause: str) -> UserError:
        return UserError(f"{self.path}, row {row}: {cause}")

    def __iter__(self) -> Iterator[tuple[int, dict[str, Cell]]]:
        """Each row that is not empty, with its number in the file. A column that the file lacks has no key."""
        count = 0
        try:
            for number, row in READERS[self.path.suffix.lower()](self):
                cells = {name: self._cell(number, name, value) for name, value in row.items()}
                if any(cells.values()):
                    count += 1
                    yield number, cells
        except UnicodeError as error:
            raise UserError(
                f"{self.path} is not in UTF-8. In a spreadsheet, save it as 'CSV UTF-8' or as .xlsx."
            ) from error
        if not count:
            raise UserError(f"{self.path} has no rows. Add some.")

    def _cell(self, number: int, name: str, value: Any) -> Cell:
        if isinstance(value, str):
            return value.strip()
        if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(own, list | dict) for own in value)):
            raise self.error(number, f"'{name}' is nested. A cell may hold text, a number or a list of those.")
        return list(map(_text, value)) if isinstance(value, list) else _text(value)

    def places(self, header: Sequence[Any]) -> dict[str, int] | None:
        """Where each of our columns is, or None if a required one is missing."""
        keys, found = list(map(header_key, header)), {}
        for name, own in self.spellings.items():
            if key := next((key for key in own if key in keys), None):
                found[name] = keys.index(key)
        if not found or not set(self.required) <= found.keys():
            return None
        if len(keys) > MOST_COLUMNS:
            raise UserError(f"{self.path} has more than {MOST_COLUMNS:,} columns, the limit. Remove those not needed.")
        if twice := [keys[place] for place in found.values() if keys.count(keys[place]) > 1]:
            raise UserError(f"{self.path} has two columns named '{twice[0]}'. Rename one.")
        return found

    def lacking(self, headers: Iterable[Sequence[Any]]) -> UserError:
        def missing(header: Sequence[Any]) -> list[str]:
            return [name for name in self.required if set(self.spellings[name]).isdisjoint(map(header_key, header))]

        header = min(headers, key=lambda own: (len(missing(own)), len(own) < 2), default=())
        name = next(iter(missing(header) or self.spellings))
        return UserError(
            f"{self.path} has no column {' or '.join(map(repr, self.spellings[name]))}. "
            f"It has: {', '.join(str(own)[:40] for own in header[:30]) or 'none'}. "
            f"Rename one, or name it with --set columns.{name}=HEADER."
        )

    def under(self, header: Sequence[Any], rows: Iterable[tuple[int, Sequence[Any]]]) -> Numbered:
        places = self.places(header)
        if places is None:
            raise self.lacking([header])
        width = max(place for place, name in enumerate(header) if str(name).strip()) + 1
        for number, row in rows:
            if any(str(cell).strip() for cell in row[width:]):
                raise self.error(number, "it has more cells than the header. Put quotes around text with a separator.")
            yield number, {name: row[place] if place < len(row) else "" for name, place in places.items()}


def _text(value: Any) -> str:
    if value is None or value != value:  # NaN
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, newline="") as text:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_ROW), ""), start=1):
            if len(line) == LONGEST_ROW:
                raise UserError(f"{path}, row {number} is longer than 4 million characters, the limit. Shorten it.")
            yield line


def _delimited(table: Table) -> Numbered:
    lines, seen = _lines(table.path), []
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    for line in islice(lines, HEADER_WITHIN):
        delimiter = "\t" if table.path.suffix.lower() == ".tsv" else ","  # With one column there is none to find.
        with suppress(csv.Error):
            delimiter = csv.Sniffer().sniff(line[:4096].replace("'", "").replace('"', ""), ",;\t|").delimiter
        seen.append(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        if table.places(seen[-1]):
            break
    else:
        raise table.lacking(seen)
    number = len(seen)
    try:
        for numbered in table.under(
            seen[-1], enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), number + 1)
        ):
            number = numbered[0]
            yield numbered
    except csv.Error as error:
        raise table.error(
            number + 1, f'a quote is not closed ({error}). Inside quoted text, write a quote as "".'
        ) from error


def _json_lines(table: Table) -> Numbered:
    places: dict[tuple[str, ...], dict[str, int] | None] = {}
    for number, line in enumerate(_lines(table.path), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            if "\\ud" in line.lower():  # Half of an emoji, as a cut leaves it, would stop a tokenizer.
                record = json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace"))
            header, values = tuple(record.keys()), list(record.values())
        except (ValueError, AttributeError, RecursionError) as error:
            raise table.error(
                number, f"it is not one plain JSON object ({first_line(error)[:80]}). Mend it."
            ) from error
        if (own := places.get(header) or table.places(header)) is None:
            raise table.error(number, str(table.lacking([header])).replace(str(table.path), "it", 1))
        places = {header: own}
        yield number, {name: values[place] for name, place in own.items()}


def _parquet(table: Table) -> Numbered:
    from datamodules.files.parquet import Parquet

    header = Parquet(table.path, []).schema.names
    if (places := table.places(header)) is None:
        raise table.lacking([header])
    names = {name: header[place].strip().lower() for name, place in places.items()}
    batches = Parquet(table.path, list(dict.fromkeys(names.values()))).batches()
    for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
        yield number, {name: row[column] for name, column in names.items()}


def _excel(table: Table) -> Numbered:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(table.path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MOST_SHEET_BYTES:
                raise UserError(f"{table.path} unpacks to more than 1 GB, the limit for Excel. Save it as CSV.")
        book = load_workbook(table.path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise UserError(
            f"{table.path} is damaged, or is not an Excel file ({first_line(error)}). Save it again."
        ) from error
    found, seen = {}, []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state them wrongly.
        rows = enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), start=1)
        for _, header in islice(rows, HEADER_WITHIN):
            seen.append(header)
            if table.places(header):
                found[sheet.title] = table.under(header, rows)
                break
    if len(found) > 1:
        raise UserError(f"{table.path} has such a table on the sheets {' and '.join(found)}. Keep only one.")
    if not found:
        raise table.lacking(seen)
    yield from next(iter(found.values()))
    book.close()


def _shown(cell: Any) -> Any:
    """An id such as 007 is often the number 7 in the format 000."""
    if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else cell.value


READERS: dict[str, Callable[[Table], Numbered]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), _delimited),
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    ".parquet": _parquet,
    ".xlsx": _excel,
}


def inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
