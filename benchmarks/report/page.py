"""One self-contained HTML page for a comparison."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader
from plotly.offline import get_plotlyjs

from benchmarks.judging.outputs import fingerprint, text_tables, written
from benchmarks.report.charts import overall_charts, task_charts
from benchmarks.report.choice import choice_charts, race_sheet
from benchmarks.report.tables import task_sheets
from benchmarks.scoring.compare import Comparison
from benchmarks.scoring.tally import key_of
from benchmarks.settings import Prices
from datamodules.files.cache import write_text
from datamodules.files.outputs import in_the_way
from datamodules.formats.items import picks
from datamodules.hashing import digest, stable_hash

MAX_EXAMPLES = 2000
MAX_RATED = 300
LONGEST_TEXT = 600
"""Per task. They keep the page at a size that a browser opens at once."""


def _shown(value: Any, titles: dict[str, str] | None = None) -> str:
    """With `titles`, the value is an item's id, or a ranking of which the first is shown."""
    if titles:
        id_ = value[0] if isinstance(value, list) else value
        value = titles.get(id_, id_ or "(invented)")
    text = ("; " if any(" " in part for part in value) else " ").join(value) if isinstance(value, list) else str(value)
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"


def _examples(comparison: Comparison, task: str) -> dict[str, Any]:
    """A seeded sample of the test set, with each system's answer. The page finds the disagreements."""
    entries = comparison.headlines(task)
    share = MAX_EXAMPLES / entries[0].results[0]["n"]
    columns = defaultdict[Path, dict](dict)
    for place, entry in enumerate(entries):
        columns[entry.runs[0].folder][key_of(entry.results[0])] = place
    rows: dict[str, dict[str, Any]] = {}
    for run in {entry.runs[0].folder: entry.runs[0] for entry in entries}.values():
        lines = run.settings.tasks[entries[0].task].prompt.input
        for sample in run.samples():
            column = columns[run.folder].get(key_of(sample))
            if column is None or stable_hash(sample["id"], 0) / 2**63 >= share:
                continue
            inputs = [
                f"{name}: {_shown(value)}"
                for name, value in sample["inputs"].items()
                if value and (name == "context" or any(f"{{{name}}}" in line for line in lines))
            ]
            titles = dict(
                zip(*(sample["inputs"].get(key, ()) for key in ("candidate_ids", "candidates")), strict=False)
            )
            row = rows.setdefault(
                sample["id"],
                {
                    "id": sample["id"],
                    "input": "\n".join(inputs),
                    "target": _shown(sample["target"], titles),
                    "answers": [None] * len(entries),
                },
            )
            row["answers"][column] = (
                _shown(sample["prediction"], titles) if sample["valid"] else f"(invalid) {_shown(sample['output'])}"
            )
    return {
        "systems": [entry.label for entry in entries],
        "rows": [row for row in rows.values() if None not in row["answers"]],
        "total": entries[0].results[0]["n"],
    }


def _gallery(comparison: Comparison, task: str) -> list[dict[str, Any]]:
    """The questions of the run that shows the most of them, with each system's picks by candidate number."""
    entries = comparison.headlines(task)
    galleries = [entry.runs[0].gallery(entry.task) for entry in entries]
    questions: dict[str, Any] = {
        question["id"]: question | {"answers": {}}
        for question in max(galleries, key=lambda gallery: len(json.dumps(gallery)))
    }
    for question in questions.values():
        question["candidates"] = [item | {"label": f"#{n}"} for n, item in enumerate(question["candidates"], start=1)]
    for entry in entries if questions else ():
        for sample in entry.runs[0].samples():
            if key_of(sample) == key_of(entry.results[0]) and sample["id"] in questions:
                question = questions[sample["id"]]
                labels = {None: "(invented)"} | {item["id"]: item["label"] for item in question["candidates"]}
                shown = [
                    (labels.get(id_, "(other)"), id_ == sample["target"]) for id_ in picks(sample["prediction"])[:20]
                ]
                question["answers"][entry.label] = shown if sample["valid"] else []
    return list(questions.values())


def _blind(comparison: Comparison, task: str) -> dict[str, Any] | None:
    """Texts are rated whole, so they are not cut."""
    if task not in text_tables(comparison):
        return None
    rows = [
        {
            "id": row.id,
            "input": row.input,
            "outputs": list(row.outputs.values()),
            "marks": list(map(fingerprint, row.outputs.values())),
        }
        for row in written(comparison, task)[:MAX_RATED]
    ]
    systems = [entry.label for entry in comparison.headlines(task)]
    return {"task": task, "systems": systems, "rows": rows, "key": digest([systems, rows])}


def check_page(path: Path, force: bool) -> None:
    """Refuses to replace a file that is not a report. A report says so in its title."""
    if path.exists() and not force:
        with path.open("rb") as file:
            if b"<title>aislebench: " not in file.read(1024):
                raise in_the_way(path)


def write_page(comparison: Comparison, path: Path, prices: Prices | None) -> None:
    sections = [
        {
            "task": task,
            "sheets": task_sheets(comparison, task, prices),
            "charts": {
                name: json.loads(figure.to_json()) for name, figure in task_charts(comparison, task, prices).items()
            },
            "examples": _examples(comparison, task),
            "blind": _blind(comparison, task),
            "gallery": _gallery(comparison, task),
        }
        for task in comparison.entries
    ]
    template = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True).get_template("page.html")
    studies = list(dict.fromkeys(run.study for run in comparison.runs if run.study))
    choice = comparison.runs[0].run.choice
    overall = overall_charts(comparison) | (choice_charts(choice) if choice else {})
    page = template.render(
        title=", ".join(studies) or ("what to ship" if choice else "comparison"),
        words=choice["words"] if choice else [],
        race=race_sheet(choice) if choice else None,
        sections=sections,
        overall={name: json.loads(figure.to_json()) for name, figure in overall.items()},
        plotly=get_plotlyjs(),
    )
    write_text(path, page.encode(errors="replace").decode())
