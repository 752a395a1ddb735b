"""Carrying out a study's cells."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.choice.race import OUT_OF_REACH, Contender, Race, changed, ladder
from benchmarks.choice.trials import Trial
from benchmarks.config import resolve
from benchmarks.console import note
from benchmarks.layers import merged
from benchmarks.runs.assembly import load_data
from benchmarks.runs.cells import Job, Outcome
from benchmarks.runs.folder import FORMAT, STUDY_INDEX, Results
from benchmarks.runs.study_plan import Cell
from benchmarks.runs.watchers import WandbRun
from benchmarks.runs.workers import Workers
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_json
from datamodules.files.outputs import in_the_way
from lit_modules import distributed


class _CellRace(Race):
    """Is the race of `choose`, without a budget and with a study's workers."""

    def __init__(self, study: "StudyRun", cells: dict[str, Cell], workers: Workers) -> None:
        super().__init__()
        self.study = study
        self.cells = cells
        self.workers = workers
        self.last_cells: dict[str, Cell] = {}

    def sizes(self, contender: Contender) -> Sequence[int | None]:
        settings = self.cells[contender.name].settings
        if not settings.trains or len(settings.task) > 1:
            return [None]
        *earlier, _ = ladder(settings, len(load_data(settings).tasks[settings.task[0]].train))
        # It takes two trials to stop a contender, so a single one before the last would save nothing.
        return [*earlier, None] if len(earlier) > 1 else [None]

    def trial(self, contender: Contender, size: int | None) -> Trial:
        cell = self.cells[contender.name]
        if size:
            request = changed(cell.request, train_size=size)
            cell = replace(cell, request=request, settings=resolve(request))
        note(f"{cell.label} on {','.join(cell.settings.task)}{f', {size:,} rows' if size else ''}")
        outcome = self.study.outcomes[cell.name] = self.workers.run(self.study.job(cell))
        if outcome.error:
            raise UserError(outcome.error)
        self.last_cells[contender.name] = cell
        return Trial.of_method(self.study.results(cell), cell.request)


class StudyRun:
    def __init__(self, name: str, cells: list[Cell], folder: Path, force: bool) -> None:
        if distributed.was_launched() or any(cell.settings.num_nodes > 1 for cell in cells):
            raise UserError("A study starts its own processes. Start it once, with --devices, --parallel or --cluster.")
        index = folder / STUDY_INDEX
        if index.exists() and not force and not (read_checked(index) or {}).keys() >= {"format", "study", "cells"}:
            raise in_the_way(index)
        self.name = name
        self.cells = list(cells)
        self.folder = folder
        self.outcomes: dict[str, Outcome] = {}

    def carry_out(self, workers: Workers) -> list[dict[str, Any]]:
        """Gives the entries of `study.json`. A cell that fails is recorded there, and the others go on."""
        for task in dict.fromkeys(tuple(cell.settings.task) for cell in self.cells if cell.competes):
            self._race([cell for cell in self.cells if tuple(cell.settings.task) == task and not cell.merge], workers)
        self._run_all([cell for cell in self.cells if not cell.merge and cell.name not in self.outcomes], workers)
        self._run_all([cell for cell in self.cells if cell.merge], workers)
        finalists = list(self._finalists())
        self.cells += finalists
        self._run_all(finalists, workers)
        entries = [
            {
                "label": cell.label,
                "role": cell.role,
                "tasks": cell.settings.task,
                "seed": cell.settings.seed,
                "run": self.outcomes[cell.name].folder_name,
                "error": self.outcomes[cell.name].error,
            }
            for cell in self.cells
        ]
        write_json(self.folder / STUDY_INDEX, {"format": FORMAT, "study": self.name, "cells": entries})
        return entries

    def _race(self, cells: list[Cell], workers: Workers) -> None:
        """The first seed of each label races. A cell that is stopped early gives way to its last trial."""
        first = {cell.label: cell for cell in reversed(cells)}
        for task in load_data(cells[0].settings).tasks.values():
            task.require("test")  # A race is wasted if its winner cannot be tested.
        race = _CellRace(self, first, workers)
        race.run([Contender(label, first[label].request) for label in reversed(first)], workers.slots or 1)
        for label in (label for label, reason in race.stopped.items() if reason == OUT_OF_REACH):
            note(f"{label}: {OUT_OF_REACH}")
            last = race.last_cells[label]
            stopped = replace(last, label=f"{label} on {race.curves[label][-1].rows:,} rows", competes=False)
            self.cells = [cell for cell in self.cells if not (cell in cells and cell.label == label)] + [stopped]

    def _run_all(self, cells: list[Cell], workers: Workers) -> None:
        def run(cell: Cell) -> None:
            place = "test" if cell.role else f"{self.cells.index(cell) + 1}/{len(self.cells)}"
            note(f"[{place}] {cell.label} on {','.join(cell.settings.task)}, seed {cell.settings.seed}")
            if failed := [parent for parent in cell.parents if self.outcomes[parent.name].error]:
                outcome = Outcome(cell.name, f"Its specialist for {failed[0].settings.task[0]} failed.")
            else:
                outcome = workers.run(self.job(cell))
            if outcome.error:
                note(f"{cell.label} failed: {outcome.error}")
            self.outcomes[cell.name] = outcome

        if workers.slots is None:
            list(map(run, cells))
            return
        pool = ThreadPoolExecutor(workers.slots)
        try:
            list(pool.map(run, cells))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def results(self, cell: Cell) -> Results:
        return Results(self.folder / self.outcomes[cell.name].folder_name)

    def job(self, cell: Cell) -> Job:
        project = cell.settings.wandb
        wandb = WandbRun(project, cell.label, self.name, str(self.folder)) if project else None
        if not cell.merge:
            return Job(cell.request, self.folder, cell.name, wandb)
        data = {"tasks": {name: {"data": task.data} for name, task in cell.settings.tasks.items()}}
        flags = {key: value for key, value in cell.request.flags.items() if key not in ("train_size", "epochs")}
        adapters = tuple(str(self.results(parent).checkpoint) for parent in cell.parents)
        return Job(
            replace(cell.request, flags=merged(flags, data)), self.folder, cell.name, wandb, cell.merge, adapters
        )

    def _merit(self, repeats: list[Cell]) -> float:
        runs = map(self.results, repeats)
        return mean(max(map(run.merit, run.method_results[:1] or run["results"])) for run in runs)

    def _finalists(self) -> Iterator[Cell]:
        """Gives each task's two best contenders on validation, now on test. Their checkpoints are reused."""
        contenders: dict[str, dict[str, list[Cell]]] = {}
        for cell in self.cells:
            if cell.competes and not self.outcomes[cell.name].error:
                contenders.setdefault(",".join(cell.settings.task), {}).setdefault(cell.label, []).append(cell)
        for task, by_label in contenders.items():
            ranked = sorted(by_label.values(), key=self._merit, reverse=True)
            note(f"Picked for {task} on validation: {ranked[0][0].label} ({abs(self._merit(ranked[0])):.3f})")
            for role, repeats in zip(("winner", "runner-up"), ranked, strict=False):
                for cell in repeats:
                    request = replace(cell.request, cell=cell.request.cell | {"test_on": "test"})
                    yield Cell(f"{role}: {cell.label}", request, resolve(request), role=role)
