"""The texts that a comparison's systems wrote, side by side."""

from typing import NamedTuple

from benchmarks.scoring.compare import Comparison
from benchmarks.scoring.tally import key_of
from datamodules.hashing import digest, stable_hash
from datamodules.text import flat_text


class Written(NamedTuple):
    """One test example, with what each system wrote for it."""

    id: str
    group: str
    input: str
    outputs: dict[str, str]


def fingerprint(output: str) -> str:
    """Ties a rating to the text that was rated. The letter keeps a spreadsheet from reading it as a number."""
    return f"x{digest(output)[:8]}"


def text_tables(comparison: Comparison) -> list[str]:
    return [
        table
        for table, (first, *_) in comparison.entries.items()
        if first.tallies[0].settings.format.kind == "text" and len(comparison.headlines(table)) > 1
    ]


def written(comparison: Comparison, table: str) -> list[Written]:
    """Gives the examples in a seeded order, so that people and a model who stop early have seen the same ones."""
    rows: dict[str, Written] = {}
    entries = comparison.headlines(table)
    names = entries[0].tallies[0].settings.prompt.fields
    for entry in entries:
        for sample in entry.runs[0].samples():
            if key_of(sample) == key_of(entry.results[0]):
                values = ((name, sample["inputs"].get(name)) for name in names)
                lines = (
                    f"{name}: {flat_text(part)}"
                    for name, value in values
                    for part in (value if isinstance(value, list) else [value])
                    if part
                )
                row = rows.setdefault(sample["id"], Written(sample["id"], sample["group"], "\n".join(lines), {}))
                row.outputs[entry.label] = sample["prediction"]
    whole = (row for row in rows.values() if len(row.outputs) == len(entries))
    return sorted(whole, key=lambda row: stable_hash(row.id, 0))
