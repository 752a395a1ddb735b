"""`lightning predict`: a run's answers for a table without targets."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from benchmarks.choice.calibration import calibrated, least_confidence
from benchmarks.console import progress_bar
from benchmarks.runs.folder import Results
from benchmarks.runs.reopen import reopened
from benchmarks.settings import Wishes
from datamodules.errors import UserError, unknown
from datamodules.examples import Example
from datamodules.files.outputs import check_file, in_the_way, output_file
from datamodules.files.spreadsheets import delimiter_for, write_table
from datamodules.files.tables import Table, header_key
from datamodules.formats.items import picks
from datamodules.module import CHUNK_ROWS, Step
from datamodules.samples import Sample
from datamodules.sources.choose import table_layout
from datamodules.task import Task
from datamodules.unlabelled import InputRow, input_table, unlabelled
from lit_modules.answer import Answer
from lit_modules.baselines.floors import Floor
from lit_modules.system import System
from lit_modules.trainer import trainer_for

ANSWER_COLUMNS = ("prediction", "confidence")
ITEM_COLUMNS = ("title", "context", "candidates", "context_ids", "candidate_ids")


@dataclass
class Predicted:
    rows: int = 0
    unanswered: Counter[str] = field(default_factory=Counter)
    column: str = "prediction"
    """The header of the answers, which is another if the input has that one."""


def _best_answers(task: Task, sample: Sample, count: int) -> list[Any]:
    if task.settings.format.kind == "ranking":
        return list(filter(None, sample["prediction"]))[:count]
    scores = Answer.of(sample).scores or {}
    ranked = sorted(scores, key=lambda name: -scores[name])
    return list(dict.fromkeys([sample["prediction"], *ranked]))[:count]


class _Answers(Callback):
    """Collects the cells to add to each row of the file."""

    def __init__(self, task: Task, bar: Any, wishes: Wishes, calibration: dict[str, Any] | None) -> None:
        self.task = task
        self.top = wishes.top
        self.calibration = calibration
        self.least_confidence = least_confidence(calibration, wishes.min_precision) if wishes.min_precision else 0
        self.bar = bar
        self.progress = bar.add_task("Predicting", total=None)
        self.by_row: dict[int, dict[str, Any]] = {}
        self.waiting: list[InputRow] = []
        self.unanswered = Counter[str]()

    def examples(self, table: Table) -> Iterator[Example]:
        for row in unlabelled(self.task, table):
            if row.example:
                self.waiting.append(row)
                yield row.example
            else:
                self.unanswered[row.fault or ""] += len(row.numbers)

    def _confidence(self, sample: Sample) -> float | None:
        raw = Answer.of(sample).confidence
        return float(calibrated(self.calibration, raw)) if self.calibration and raw is not None else raw

    def on_predict_batch_end(self, trainer: Trainer, module: LightningModule, samples: list[Sample], *_: Any) -> None:
        # The last decoding is the constrained one, if there is any, and that keeps a valid free answer.
        samples = [sample for sample in samples if sample["decoding"] == samples[-1]["decoding"]]
        for row, sample in zip(self.waiting, samples, strict=False):
            cells: dict[str, Any] = {"id": sample["id"]}
            if sample["valid"]:
                cells["confidence"] = None if isinstance(module, Floor) else self._confidence(sample)
                cells["top"] = _best_answers(self.task, sample, self.top) if self.top else None
                if (cells["confidence"] or 0) >= self.least_confidence:
                    cells["prediction"] = sample["prediction"]
                else:
                    self.unanswered["too unsure for min_precision"] += len(row.numbers)
            else:
                self.unanswered["to which the system gave no valid answer"] += len(row.numbers)
            if self.task.has_items:
                inputs = sample["inputs"]
                first = next(filter(None, picks(sample["prediction"])), None)
                cells |= inputs | {
                    "title": dict(zip(inputs["candidate_ids"], inputs["candidates"], strict=True)).get(first)
                }
            self.by_row |= dict.fromkeys(row.numbers, cells)
        del self.waiting[: len(samples)]
        self.bar.update(self.progress, completed=len(self.by_row))


def predict_file(
    results: Results, source: Path, out: Path, task_name: str | None, force: bool, wishes: Wishes
) -> Predicted:
    """Writes every row and column of `source`, and the answers after them. `out` appears only once it is whole."""
    names = results.settings.task
    delimiter = delimiter_for(out)
    if out.resolve().parent == results.folder:
        raise UserError(f"{out} would lie inside the run. Pass another file to --out.")
    if out.resolve() == source.resolve() and not force:
        raise in_the_way(out)
    check_file(out, "predict", force)
    if not task_name and len(names) > 1:
        raise UserError(f"The run has the tasks {', '.join(names)}. Choose one with --task.")
    if (task_name := task_name or names[0]) not in names:
        raise unknown("task of this run:", task_name, names)
    system = reopened(results)
    if task_name not in system.tasks:
        raise UserError("The floors of several tasks cannot predict. Run --method floors on one task.")
    task = system.tasks[task_name]
    table = input_table(task, source, _required_columns(results, task))
    columns = list(dict.fromkeys(column for record in table.records() for column in _columns(record.header)))
    if wishes.top and not (task.has_items or task.settings.format.kind == "label"):
        raise UserError("--top lists labels or items, and this task has neither. Leave it out.")
    if wishes.top and task.has_items and system.ranks_catalogue and not system.settings.needs_model:
        task.settings = task.settings.model_copy(update={"candidates": "all"})
    answers = _answer(system, task, table, wishes, (results.choice or {}).get("calibration"))
    if not answers.by_row:
        reasons = "; ".join(f"{rows:,} {reason}" for reason, rows in answers.unanswered.items())
        raise UserError(f"No row of {source} can be answered: {reasons}. Mend the file.")

    added = _added_columns(task, [header for header, _ in columns], wishes)
    predicted = Predicted(unanswered=answers.unanswered, column=added["prediction"])

    def rows() -> Iterator[list[Any]]:
        for record in table.records():
            given = dict(zip(_columns(record.header), record.values, strict=True))
            cells = answers.by_row.get(record.number, {})
            predicted.rows += 1
            yield [*map(given.get, columns), *map(cells.get, added)]

    with output_file(out, "predict", force) as draft:
        write_table(draft, delimiter, [*(header for header, _ in columns), *added.values()], rows())
    return predicted


def _required_columns(results: Results, task: Task) -> list[str]:
    """A field that the run's own table had must be there, even if the task could do without it."""
    if task.has_items:
        return ["items"]
    layout = table_layout(task.settings)
    headers = results["rows"][task.name].get("account", {}).get("columns", {})
    return [name for name in layout.named if name in layout.required or headers.get(name)]


def _columns(header: Any) -> list[tuple[str, int]]:
    """A column is its header, and how many of that name come before it."""
    seen = Counter[str]()
    columns = []
    for name in header:
        columns.append((name, seen[name]))
        seen[name] += 1
    return columns


def _added_columns(task: Task, headers: list[str], wishes: Wishes) -> dict[str, str]:
    """Gives the header of each column that we add. No column of the input is replaced."""
    taken = set(map(header_key, headers))
    added = {} if "id" in taken else {"id": "id"}
    for name in (*ANSWER_COLUMNS, *(["top"] if wishes.top else [])):
        choices = (name if number == 1 else f"{name}_{number}" for number in count(1))
        added[name] = next(header for header in choices if header_key(header) not in taken)
    return added | {name: name for name in ITEM_COLUMNS if task.has_items and header_key(name) not in taken}


def _answer(system: System, task: Task, table: Table, wishes: Wishes, calibration: dict[str, Any] | None) -> _Answers:
    system.optimize_for_inference()
    with progress_bar() as bar:
        answers = _Answers(task, bar, wishes, calibration)
        examples = answers.examples(table)

        def chunks() -> Iterator[Step]:
            while chunk := list(islice(examples, CHUNK_ROWS)):
                system.describe_items(task, [*chunk, *task.shots], must_have_photos=False)
                yield Step(0, chunk)

        with trainer_for(system.settings, answers) as trainer:
            trainer.predict(system, chunks(), return_predictions=False)
    return answers
