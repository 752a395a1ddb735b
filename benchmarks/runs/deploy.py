"""`lightning predict`: a run's answers for a table without targets."""

import csv
import json
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from lightning import Callback, LightningModule, Trainer

from benchmarks.console import progress_bar
from benchmarks.runs.folder import Results
from benchmarks.runs.reopen import reopened
from datamodules.errors import UserError, unknown
from datamodules.files.cache import atomic
from datamodules.files.tables import inert
from datamodules.formats.items import picks
from datamodules.module import CHUNK_ROWS, Step
from datamodules.unlabelled import unlabelled
from lit_modules.baselines.floors import Floor
from lit_modules.features.summaries import ItemSteps
from lit_modules.system import Sample
from lit_modules.trainer import trainer_for

DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None}


def _confidence(sample: Sample) -> float | None:
    """The best answer's share of the probability of all legal ones. It is not calibrated."""
    if not (sample["scores"] and sample["valid"]):
        return None
    best = max(sample["scores"].values())
    return 1 / sum(math.exp(score - best) for score in sample["scores"].values())


class _Output(Callback):
    def __init__(self, file: IO[str], delimiter: str | None, bar: Any) -> None:
        self.file, self.count, self.bar, self.row = file, 0, bar, bar.add_task("Predicting", total=None)
        self.table = csv.writer(file, delimiter=delimiter, lineterminator="\n") if delimiter else None

    def on_predict_batch_end(self, trainer: Trainer, module: LightningModule, samples: list[Sample], *_: Any) -> None:
        for sample in [
            own for own in samples if own["decoding"] == samples[-1]["decoding"]
        ]:  # Constrained, if it can be.
            inputs, prediction = sample["inputs"], sample["prediction"]
            row = {"id": sample["id"], "prediction": prediction}
            row["confidence"] = None if isinstance(module, Floor) else _confidence(sample)
            if "candidate_ids" in inputs:
                first = next(filter(None, picks(prediction)), None)
                row["title"] = dict(zip(inputs["candidate_ids"], inputs["candidates"], strict=True)).get(first)
            self._write(row | {name: value for name, value in inputs.items() if name not in row})
        self.bar.update(self.row, completed=self.count)

    def _write(self, row: dict[str, Any]) -> None:
        if not self.table:
            self.file.write(json.dumps(row, ensure_ascii=False) + "\n")
        else:
            if not self.count:
                self.table.writerow(map(inert, row))
            self.table.writerow(
                inert(json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell) for cell in row.values()
            )
        self.count += 1


def predict_file(results: Results, source: Path, out: Path, task_name: str | None) -> int:
    """Returns the number of rows. `out` appears only once it is whole."""
    names = results.settings.task
    if out.suffix.lower() not in DELIMITERS:
        raise UserError(f"--out must end in {', '.join(DELIMITERS)}, and {out} does not.")
    if (
        out.resolve() in (source.resolve(), *(Path(task.data) for task in results.settings.tasks.values()))
        or out.resolve().parent == results.folder
    ):
        raise UserError(f"{out} would overwrite data or lie inside the run. Pass another file to --out.")
    if not task_name and len(names) > 1:
        raise UserError(f"The run has the tasks {', '.join(names)}. Choose one with --task.")
    if (task_name := task_name or names[0]) not in names:
        raise unknown("task of this run:", task_name, names)
    system = reopened(results)
    if task_name not in system.tasks:
        raise UserError("The floors of several tasks cannot predict. Run --method floors on one task.")
    task, steps = system.tasks[task_name], ItemSteps(system.settings)
    examples = unlabelled(task, source)

    def chunks() -> Iterator[Step]:
        while chunk := list(islice(examples, CHUNK_ROWS)):
            if not isinstance(system, Floor):
                steps.describe(task, [*chunk, *task.shots], must_have_photos=False)
            yield Step(0, chunk)

    with (
        atomic(out) as draft,
        draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
        progress_bar() as bar,
    ):
        output = _Output(file, DELIMITERS[out.suffix.lower()], bar)
        with trainer_for(system.settings, output) as trainer:
            trainer.predict(system, chunks(), return_predictions=False)
    return output.count
