"""`--predictions`: the answers of a system that the shop already has."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.errors import UserError
from datamodules.examples import Example, Fields
from datamodules.files.tables import Cell, Table
from datamodules.formats.base import Parsed
from datamodules.hashing import digest_file
from datamodules.sources.choose import table_layout
from datamodules.sources.columns import number_in, text
from datamodules.sources.layout import Layout
from datamodules.task import Task
from datamodules.text import flat_text, visible
from datamodules.unlabelled import input_table, item_ids
from lit_modules.answer import Answer
from lit_modules.settings import PredictionSettings
from lit_modules.system import System


class _Given(NamedTuple):
    number: int
    id: str
    fields: Fields
    prediction: Cell
    score: str


@dataclass
class ScoredAnswer(Answer):
    score: float | None = None
    """What the system orders a query's products by."""


def _shown(fields: Fields, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", flat_text(fields.get(name, ""))) for name in names)


class GivenAnswers(System):
    """Rows are matched by their inputs where the file has them, and else by id. No id is a row's position."""

    Settings = PredictionSettings
    settings: PredictionSettings
    needs_model = False
    ranks_catalogue = True

    def inputs(self) -> dict[str, Any]:
        return {"predictions_hash": digest_file(Path(self.settings.predictions or ""))}

    def check(self) -> None:
        if not self.settings.predictions:
            raise UserError("This method scores a file of answers. Name it with --predictions FILE.")
        task = self.only_task()
        spellings: dict[str, Sequence[str]] = {"prediction": ["predicted", "output", "answer"], "score": []}
        if task.settings.format.kind == "grade":
            spellings["prediction"] = [*spellings["prediction"], "score"]
        table = input_table(task, Path(self.settings.predictions), ["prediction"], spellings)
        rows = list(_given_rows(task, table))
        needed, present = _input_fields(task, table)
        by_content = set(needed) <= set(present)
        if not by_content and "id" not in table.headers:
            columns = "items" if task.has_items else ", ".join(needed)
            raise UserError(f"{table.path} must have the column id, or the inputs ({columns}). Add them.")
        found = defaultdict[object, list[_Given]](list)
        for row in rows:
            found[_shown(row.fields, needed) if by_content else row.id].append(row)

        self.has_scores = "score" in table.headers and (task.settings.ranks_queries or bool(task.settings.label_gains))
        self.given: dict[str, _Given] = {}
        missing = []
        for example in task.test:
            matches = found.get(_shown(example.fields, needed) if by_content else example.id, [])
            same_inputs = [row for row in matches if _shown(row.fields, present) == _shown(example.fields, present)]
            if matches := same_inputs or (matches if by_content else []):
                self.given[example.id] = _one_answer(table, [row for row in matches if row.id == example.id] or matches)
            else:
                missing.append(example)
        if missing:
            first = " | ".join(_shown(missing[0].fields, needed))[:80] if by_content else missing[0].id
            raise UserError(
                f"{table.path} lacks {len(missing):,} of the {len(task.test):,} test examples, such as '{first}'. "
                "Rows are matched by their inputs or ids, never by their position. `lightning data --out DIR` "
                "writes test.csv with both: add a column `prediction` to that. An empty one counts as wrong."
            )
        self._check_numbers(task, table)

    def _check_numbers(self, task: Task, table: Table) -> None:
        for row in self.given.values() if self.has_scores else ():
            if row.score and number_in(row.score) is None:
                raise table.error(row.number, f"the score is '{row.score}'. Write a number.")
        if task.settings.format.kind != "label":
            return
        labels = table_layout(task.settings).spelt
        strays = [text(row.prediction) for row in self.given.values() if visible(text(row.prediction)) not in labels]
        if sum(number_in(stray) is not None for stray in strays) > len(self.given) / 2:
            raise UserError(
                f"{table.path} predicts numbers, and {task.name} needs labels. Give the labels under `prediction`. "
                "To rank by the numbers, put them under `score`, or use --task relevance."
            )

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        layout = None if task.has_items else table_layout(task.settings)
        answers = []
        for example in examples:
            row = self.given[example.id]
            parsed = _parsed(task, layout, example, row.prediction) if layout else _picks(task, example, row.prediction)
            answer = Answer(example, *parsed, output=text(row.prediction))
            answers.append(ScoredAnswer(**vars(answer), score=number_in(row.score)) if self.has_scores else answer)
        return answers


def _parsed(task: Task, layout: Layout, example: Example, cell: Cell) -> Parsed:
    if cell != "":
        with suppress(ValueError):
            return Parsed(layout.prediction_of(example.fields, cell), True)
    return Parsed(task.format.parse(example.fields, "").prediction, False)


def _picks(task: Task, example: Example, cell: Cell) -> Parsed:
    offered = example.fields["candidate_ids"] or task.catalogue.numbers
    ranking = [id_ if id_ in offered else None for id_ in item_ids(task.catalogue, cell)]
    first = next(iter(ranking), None)
    return Parsed(ranking, any(ranking)) if task.settings.format.kind == "ranking" else Parsed(first, bool(first))


def _given_rows(task: Task, table: Table) -> Iterator[_Given]:
    if task.has_items:
        for number, cells in table:
            fields = {
                "context_ids": item_ids(task.catalogue, cells.get("items")),
                "candidate_ids": item_ids(task.catalogue, cells.get("candidates")),
            }
            yield _Given(number, text(cells.get("id")), fields, cells["prediction"], "")
        return
    layout = table_layout(task.settings)
    has_inputs = set(layout.required) <= table.columns().keys()
    for numbers, cells in layout.rows(table) if has_inputs else (([number], cells) for number, cells in table):
        fields = layout.fields_of(cells)
        yield _Given(numbers[0], text(cells.get("id")), fields, cells.get("prediction", ""), text(cells.get("score")))


def _input_fields(task: Task, table: Table) -> tuple[list[str], list[str]]:
    """Gives the fields that tell one question from another, and all those that the file has."""
    if task.has_items:
        fields = {"items": "context_ids", "candidates": "candidate_ids"}
        return list(fields.values()), [field for column, field in fields.items() if column in table.headers]
    layout = table_layout(task.settings)
    return layout.required or layout.named, [name for name in layout.named if name in table.headers]


def _one_answer(table: Table, rows: list[_Given]) -> _Given:
    for row in rows:
        if text(row.prediction).casefold() != text(rows[0].prediction).casefold():
            raise table.error(
                row.number,
                f"row {rows[0].number} has another prediction for the same example. Keep one, "
                "or tell them apart by the ids that `lightning data --out DIR` writes.",
            )
    return rows[0]
