"""The rows of a CSV, TSV, JSON Lines, Parquet or Excel file."""

import csv
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from datamodules.errors import UserError, first_line
from datamodules.files.spreadsheets import unescape_formula

LONGEST_ROW = 2**22
HEADER_WITHIN = 50
MAX_SHEET_BYTES = 2**30
WHOLLY_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Record(NamedTuple):
    number: int
    """The row's number in the file."""
    header: Sequence[str]
    values: Sequence[Any]


class RowError(Exception):
    """Its arguments are a row's number and what is wrong with the row."""


class Wanted(Protocol):
    """What a reader is told of the table that it looks for."""

    path: Path
    encoding: str | None

    def places(self, header: Sequence[Any]) -> dict[str, int] | None: ...

    def lacking(self, headers: Iterable[Sequence[Any]]) -> UserError: ...


def _lines(table: Wanted) -> Iterator[str]:
    with table.path.open("rb") as file:
        marked = json.detect_encoding(file.read(4))
    # A byte-order mark settles it, so `encoding` may be set for one of several files.
    encoding = table.encoding if table.encoding and marked == "utf-8" else marked
    try:
        with table.path.open(encoding=encoding, newline="") as text:
            for number, line in enumerate(iter(partial(text.readline, LONGEST_ROW), ""), start=1):
                if len(line) == LONGEST_ROW:
                    raise UserError(
                        f"{table.path}, row {number} is longer than 4 million characters, the limit. Shorten it."
                    )
                yield line
    except UnicodeError as error:
        raise UserError(
            f"{table.path} is not in {table.encoding or 'UTF-8'}. In a spreadsheet, save it as 'CSV UTF-8' or as "
            ".xlsx. Or name its encoding: for most files from Windows, --set encoding=cp1252."
        ) from error


def _under(cells: Sequence[Any], rows: Iterable[tuple[int, list[Any]]]) -> Iterator[Record]:
    """Fits the rows to the header's width. A header that comes again, as in joined exports, is no row."""
    width = max(place for place, name in enumerate(cells) if str(name).strip()) + 1
    header = list(map(str, cells[:width]))
    for number, row in rows:
        if len(row) > width and any(str(cell).strip() for cell in row[width:]):
            raise RowError(number, "it has more cells than the header. Put quotes around text with a separator.")
        values = row[:width] + [""] * (width - len(row))
        if row and (values != header or width == 1):
            yield Record(number, header, values)


def _delimited(table: Wanted, every_column: bool) -> Iterator[Record]:
    lines = _lines(table)
    seen: list[list[str]] = []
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
    header = seen[-1]
    numbered: Iterable[tuple[int, list[str]]]
    if delimiter == "\t" and len(header) > 1 and _each_line_is_a_row(islice(_lines(table), len(seen), None), header):
        numbered = enumerate(map(_between_tabs, lines), len(seen) + 1)
    else:
        numbered = _quoted_rows(lines, delimiter, len(header), len(seen) + 1)
    yield from _under(_unescaped(header), ((number, _unescaped(row)) for number, row in numbered))


def _unescaped(row: list[str]) -> list[str]:
    return list(map(unescape_formula, row)) if "'" in "".join(row) else row


def _each_line_is_a_row(lines: Iterable[str], header: Sequence[str]) -> bool:
    return all(line.count("\t") == len(header) - 1 for line in lines if line.strip())


def _between_tabs(line: str) -> list[str]:
    """Most programs write TSV without quoting, so a quote is text unless it encloses a whole cell."""
    cells = line.rstrip("\r\n").split("\t")
    return [match[1].replace('""', '"') if (match := WHOLLY_QUOTED.fullmatch(cell.strip())) else cell for cell in cells]


def _quoted_rows(lines: Iterable[str], delimiter: str, width: int, first: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    cure = 'Inside quoted text, write a quote as "".'
    number = first
    lines_before = 0
    try:
        for row in reader:
            if reader.line_num - lines_before > 1 and _swallows_rows(row, delimiter, width):
                raise RowError(number, f"a quote opens here and takes in the rows after it. {cure}")
            yield number, row
            number += 1
            lines_before = reader.line_num
    except csv.Error as error:
        raise RowError(number, f"a quote is not closed ({error}). {cure}") from error


def _swallows_rows(row: list[str], delimiter: str, width: int) -> bool:
    """Tells whether a cell of several lines is really rows, between a stray quote and one such as that of 12"."""
    for place, cell in enumerate(row):
        first, *rest = cell.splitlines() or [""]
        if not rest or first.count(delimiter) != width - 1 - place or rest[-1].count(delimiter) != place:
            continue
        whole_rows = all(line.count(delimiter) == width - 1 for line in rest[:-1] if line)
        # Prose has a space after its commas, and rows do not.
        looks_like_rows = f"{delimiter} " not in cell if width > 1 else cell[-1].isdigit()
        if whole_rows and looks_like_rows and (len(rest) > 1 or cell[-1].isdigit()):
            return True
    return False


def _json_lines(table: Wanted, every_column: bool) -> Iterator[Record]:
    for number, line in enumerate(_lines(table), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            if "\\ud" in line.lower():  # Half of an emoji, as a cut leaves it, would stop a tokenizer.
                record = json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace"))
            header = list(record.keys())
        except (ValueError, AttributeError, RecursionError) as error:
            raise RowError(number, f"it is not one plain JSON object ({first_line(error)[:80]}). Mend it.") from error
        yield Record(number, header, list(record.values()))


def _parquet(table: Wanted, every_column: bool) -> Iterator[Record]:
    from datamodules.files.parquet import Parquet

    header = Parquet(table.path, []).schema.names
    if (places := table.places(header)) is None:
        raise table.lacking([header])
    if not every_column:
        header = [header[place] for place in sorted(set(places.values()))]
    batches = Parquet(table.path, [name.strip().lower() for name in header]).batches()
    for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
        yield Record(number, header, list(row.values()))


def _excel(table: Wanted, every_column: bool) -> Iterator[Record]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(table.path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_SHEET_BYTES:
                raise UserError(f"{table.path} unpacks to more than 1 GB, the limit for Excel. Save it as CSV.")
        book = load_workbook(table.path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise UserError(
            f"{table.path} is damaged, or is not an Excel file ({first_line(error)}). Save it again."
        ) from error
    found = {}
    seen = []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state them wrongly.
        rows = enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), start=1)
        for _, header in islice(rows, HEADER_WITHIN):
            seen.append(header)
            if table.places(header):
                found[sheet.title] = _under(header, rows)
                break
    if len(found) > 1:
        raise UserError(f"{table.path} has such a table on the sheets {' and '.join(found)}. Keep only one.")
    if not found:
        raise table.lacking(seen)
    try:
        yield from next(iter(found.values()))
    finally:
        book.close()


def _shown(cell: Any) -> Any:
    """An id such as 007 is often the number 7 in the format 000."""
    if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else cell.value


READERS: dict[str, Callable[[Wanted, bool], Iterator[Record]]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), _delimited),
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    ".parquet": _parquet,
    ".xlsx": _excel,
}
