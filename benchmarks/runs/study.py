"""Carrying out a study's cells."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.config import resolve
from benchmarks.console import note
from benchmarks.layers import merged
from benchmarks.runs.cells import Job, Outcome
from benchmarks.runs.folder import FORMAT, STUDY_INDEX, Results
from benchmarks.runs.study_plan import Cell
from benchmarks.runs.watchers import WandbRun
from benchmarks.runs.workers import Workers
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_json
from datamodules.files.outputs import in_the_way
from lit_modules import distributed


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
        self._run_all([cell for cell in self.cells if not cell.merge], workers)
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

    def _run_all(self, cells: list[Cell], workers: Workers) -> None:
        def run(cell: Cell) -> None:
            place = "test" if cell.role else f"{self.cells.index(cell) + 1}/{len(self.cells)}"
            note(f"[{place}] {cell.label} on {','.join(cell.settings.task)}, seed {cell.settings.seed}")
            if failed := [parent for parent in cell.parents if self.outcomes[parent.name].error]:
                outcome = Outcome(cell.name, f"Its specialist for {failed[0].settings.task[0]} failed.")
            else:
                outcome = workers.run(self._job(cell))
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

    def _results(self, cell: Cell) -> Results:
        return Results(self.folder / self.outcomes[cell.name].folder_name)

    def _job(self, cell: Cell) -> Job:
        project = cell.settings.wandb
        wandb = WandbRun(project, cell.label, self.name, str(self.folder)) if project else None
        if not cell.merge:
            return Job(cell.request, self.folder, cell.name, wandb)
        data = {"tasks": {name: {"data": task.data} for name, task in cell.settings.tasks.items()}}
        flags = {key: value for key, value in cell.request.flags.items() if key not in ("train_size", "epochs")}
        adapters = tuple(str(self._results(parent).checkpoint) for parent in cell.parents)
        return Job(
            replace(cell.request, flags=merged(flags, data)), self.folder, cell.name, wandb, cell.merge, adapters
        )

    def _merit(self, repeats: list[Cell]) -> float:
        runs = map(self._results, repeats)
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
