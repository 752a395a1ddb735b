"""A comparison as tables, for the terminal, Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from statistics import mean, stdev
from typing import Any, NamedTuple

from benchmarks.report.reported import reported
from benchmarks.report.terminal import grid, price_per_thousand, with_interval
from benchmarks.scoring.compare import Comparison, Pair
from benchmarks.scoring.systems import Entry
from benchmarks.settings import Prices
from datamodules.files.spreadsheets import escape_formula

Row = dict[str, Any]
"""A cell is text, a number, an estimate or None."""
CONTROLS = "datamodules.sources.controls:"
NUMBER_FORMATS = {
    "kept": ".0%",
    "distance closed": ".0%",
    "format": "+.3f",
    "substance": "+.3f",
    "p (Holm)": ".4f",
    "price per 1,000": ".4g",
    "seed sd": ".3f",
}


class Sheet(NamedTuple):
    title: str
    rows: list[Row]

    @property
    def header(self) -> list[str]:
        return list(
            dict.fromkeys(
                name for row in self.rows for name in row if any(other.get(name) is not None for other in self.rows)
            )
        )

    def texts(self) -> list[list[str]]:
        return [[_text(name, row.get(name)) for name in self.header] for row in self.rows]


def _text(column: str, cell: Any) -> str:
    if isinstance(cell, dict):
        return with_interval(cell, "+" if column == "difference" else "")
    if isinstance(cell, float):
        return format(cell, NUMBER_FORMATS.get(column, ",.1f"))
    return "" if cell is None else str(cell)


def score_row(entry: Entry) -> Row:
    measure = entry.measure
    scores = [float(measure.values(counted.counts.sum(0))[measure.headline]) for counted in entry.tallies]
    spread = stdev(scores) if len(scores) > 1 else None
    return {"system": entry.label, "decoding": entry.decoding, **entry.metrics, "seed sd": spread}


def cost_row(entry: Entry, prices: Prices | None) -> Row:
    """Without `prices`, each run's own are used."""
    run = entry.runs[0]
    result = entry.results[0]
    if entry.floor:
        return {}
    cost = {name: entry.cost(name) for name in result["cost"]}
    card = run["card"] or {}
    return {
        "system": entry.label,
        "trained on": card.get("examples", {}).get(entry.task, {}).get("used"),
        "fit s": cost["fit_seconds"],
        "merge s": mean(run["card"]["merge_seconds"] for run in entry.runs) if card.get("merge") else None,
        "s per 1,000": cost["predict_seconds"] * 1000 / result["n"],
        "tokens each": (cost["prompt_tokens"] + cost["output_tokens"]) / result["n"] or None,
        "price per 1,000": price_per_thousand(
            {**result, "cost": cost}, run.settings.served, prices or run.settings.prices
        ),
        "prompts cut": result["prompts_cut"],
        "outputs at limit": result["outputs_at_limit"],
    }


def pair_row(pair: Pair) -> Row:
    return {
        "system": pair.system,
        "against": pair.against,
        "difference": pair.difference,
        "kept": pair.kept,
        "format": pair.format,
        "substance": pair.substance,
        "p (Holm)": pair.p_holm,
        "verdict": pair.verdict,
    }


def control_rows(comparison: Comparison, task: str) -> list[Row]:
    """In a positive control the best possible score is 1, and each system follows its ablation."""
    rows = []
    ablation = None
    for entry in (entry for entry in comparison.headlines(task) if not entry.floor):
        settings = entry.runs[0].settings
        has_tokens = getattr(settings, "stages", ["text"]) != ["text"]
        if not (has_tokens or "{summary}" in settings.tasks[entry.task].prompt.item):
            ablation = entry
        elif ablation and settings.tasks[entry.task].source.startswith(CONTROLS):
            start = ablation.headline["value"]
            closed = (entry.headline["value"] - start) / ((1 - start) or 1)
            verdict = "works" if closed >= 0.5 else "fails"
            rows.append(
                {"system": entry.label, "ablation": ablation.label, "distance closed": closed, "verdict": verdict}
            )
    return rows


def task_sheets(comparison: Comparison, task: str, prices: Prices | None) -> list[Sheet]:
    entries = comparison.entries[task]
    result = entries[0].results[0]
    available = entries[0].runs[0]["rows"][entries[0].task]["test"]["available"]
    title = f"{task} on {result['data']}: {result['n']:,} of {available:,} test rows in {result['groups']:,} groups"
    pairs = [pair_row(pair) for pair in comparison.pairs if pair.task == task]
    sheets = [
        Sheet(title, [score_row(entry) for entry in entries]),
        Sheet(f"{task}: paired tests of {entries[0].measure.headline}", pairs),
        Sheet(f"{task}: pairwise judging, where a tie counts half", comparison.win_rates.get(task, [])),
        Sheet(f"{task}: what each mechanism adds to its ablation", control_rows(comparison, task)),
        Sheet(f"{task}: cost", [cost_row(entry, prices) for entry in comparison.headlines(task) if not entry.floor]),
    ]
    study = next((run.study for run in comparison.runs if run.study), None)
    for title, header, rows in reported(entries[0].task, result["data"], study):
        sheets.append(Sheet(title, [dict(zip(header, row, strict=True)) for row in rows]))
    return [sheet for sheet in sheets if sheet.rows]


def sheets(comparison: Comparison, prices: Prices | None) -> list[Sheet]:
    return [sheet for task in comparison.entries for sheet in task_sheets(comparison, task, prices)]


def for_terminal(comparison: Comparison, prices: Prices | None) -> Iterator[Any]:
    for sheet in sheets(comparison, prices):
        yield from (sheet.title, grid(sheet.header, sheet.texts()))


def escaped(text: str) -> str:
    return re.sub(r"[\\`*|<>&~$]|(?<!\w)_|_(?!\w)|(?<=\])[(\[]", r"\\\g<0>", " ".join(text.split()))


def markdown(comparison: Comparison, prices: Prices | None) -> str:
    blocks = []
    for sheet in sheets(comparison, prices):
        lines = [sheet.header, ["---"] * len(sheet.header), *sheet.texts()]
        blocks += [escaped(sheet.title), "\n".join(f"| {' | '.join(map(escaped, line))} |" for line in lines)]
    return "\n\n".join(blocks) + "\n"


def latex(comparison: Comparison, prices: Prices | None) -> str:
    words = {
        "\\": "textbackslash",
        "~": "textasciitilde",
        "^": "textasciicircum",
        "<": "textless",
        ">": "textgreater",
        "|": "textbar",
    }
    escapes = str.maketrans(
        {sign: f"\\{word}{{}}" for sign, word in words.items()}
        | {sign: f"\\{sign}" for sign in "&%$#_{}"}
        | {"[": "{[}", "\n": " "}
    )
    blocks = []
    for sheet in sheets(comparison, prices):
        header, *rows = (
            " & ".join(cell.translate(escapes) for cell in line) + r" \\" for line in (sheet.header, *sheet.texts())
        )
        opening = [
            r"\begin{table}",
            rf"\caption{{{sheet.title.translate(escapes)}}}",
            rf"\begin{{tabular}}{{{'l' * len(sheet.header)}}}",
        ]
        blocks.append(
            "\n".join([*opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}"])
        )
    return "\n\n".join(blocks) + "\n"


def flat_rows(comparison: Comparison, prices: Prices | None) -> Sheet:
    """One table of plain values: a row per score, then a row per paired test."""
    rows = [
        {"task": task, **score_row(entry), **cost_row(entry, prices)}
        for task, entries in comparison.entries.items()
        for entry in entries
    ]
    rows += [{"task": pair.task, **pair_row(pair)} for pair in comparison.pairs]
    rows += [{"task": task, **row} for task, rates in comparison.win_rates.items() for row in rates]
    flat = []
    for row in rows:
        cells: Row = {}
        for name, cell in row.items():
            parts = (
                {name: cell["value"], f"{name} low": cell["low"], f"{name} high": cell["high"]}
                if isinstance(cell, dict)
                else {name: cell}
            )
            cells |= parts
        flat.append(cells)
    return Sheet("comparison", flat)


def comma_separated(comparison: Comparison, prices: Prices | None) -> str:
    sheet = flat_rows(comparison, prices)
    text = io.StringIO()
    header = sheet.header
    lines: list[list[Any]] = [header, *([row.get(name) for name in header] for row in sheet.rows)]
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, line) for line in lines)
    return text.getvalue()


FORMATS: dict[str, Callable[[Comparison, Prices | None], str]] = {
    "markdown": markdown,
    "csv": comma_separated,
    "latex": latex,
}
