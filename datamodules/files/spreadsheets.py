"""Writing tables that a spreadsheet opens safely, and that we can read back."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from datamodules.errors import UserError

DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None}
FORMULA = re.compile(r"'*\s*[=+\-@]")
SIGNED_NUMBER = re.compile(r"[+-]\d[\d.,]*")


def escape_formula(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, so such text gets an apostrophe."""
    if isinstance(cell, str) and FORMULA.match(cell) and not SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell


def delimiter_for(path: Path) -> str | None:
    """Gives None for JSON Lines."""
    if path.suffix.lower() not in DELIMITERS:
        raise UserError(f"--out must end in {', '.join(DELIMITERS)}, and {path} does not.")
    return DELIMITERS[path.suffix.lower()]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def write_table(path: Path, delimiter: str | None, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        if delimiter is None:
            file.writelines(_json(dict(zip(header, row, strict=True))) + "\n" for row in rows)
            return
        table = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        table.writerow(map(escape_formula, header))
        for row in rows:
            table.writerow(escape_formula(_json(cell) if isinstance(cell, list | dict) else cell) for cell in row)
