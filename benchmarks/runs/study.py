"""Carrying out a study's cells."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.config import Request, resolve
from benchmarks.console import note
from benchmarks.failures import explained
from benchmarks.layers import merged
from benchmarks.runs.folder import FORMAT, STUDY_INDEX, Results, merit
from benchmarks.runs.merging import merge_adapters
from benchmarks.runs.run import Run
from benchmarks.runs.study_plan import Cell
from datamodules.errors import UserError, first_line
from datamodules.files.cache import read_checked, write_json
from datamodules.files.outputs import in_the_way
from lit_modules import world

WINNER, RUNNER_UP = "winner: ", "runner-up: "
"""These start the labels of the cells that a study has picked."""


def run_cells(name: str, cells: list[Cell], folder: Path, force: bool) -> list[dict[str, Any]]:
    """Returns the entries of `study.json`. A cell that fails is recorded there, and the others go on."""
    if world.was_launched() or any(cell.settings.num_nodes > 1 for cell in cells):
        raise UserError("A study runs on one node and starts its own processes. Start it once, with --devices.")
    if (folder / STUDY_INDEX).exists() and not force and not _is_study_index(folder / STUDY_INDEX):
        raise in_the_way(folder / STUDY_INDEX)
    done: dict[str, Results] = {}
    entries = []
    for number, cell in enumerate(chain(cells, _finalists(cells, done)), start=1):
        place = f"{number}/{len(cells)}" if number <= len(cells) else "test"
        note(f"[{place}] {cell.label} on {','.join(cell.settings.task)}, seed {cell.settings.seed}")
        entry = {
            "label": cell.label,
            "tasks": cell.settings.task,
            "seed": cell.settings.seed,
            "run": cell.name,
            "error": None,
        }
        try:
            with explained():
                settings = resolve(_merged(cell, done)) if cell.merge else cell.settings
                done[cell.name] = Run(settings, folder / cell.name).carry_out()
        except Exception as error:
            entry["error"] = (
                str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
            )
            note(f"This cell failed: {entry['error']}")
        entries.append(entry)
        gc.collect()  # A Trainer and its module refer to each other, and would keep the model in memory.
    write_json(folder / STUDY_INDEX, {"format": FORMAT, "study": name, "cells": entries})
    return entries


def _is_study_index(path: Path) -> bool:
    return (read_checked(path) or {}).keys() >= {"format", "study", "cells"}


def winners(entries: list[dict[str, Any]], folder: Path) -> list[str]:
    return [f"{cell['label']}, in {folder / cell['run']}" for cell in entries if cell["label"].startswith(WINNER)]


def _finalists(cells: list[Cell], done: dict[str, Results]) -> Iterator[Cell]:
    """For each task, the two contenders that did best on validation, now on test. Their checkpoints are reused."""
    contenders: dict[str, dict[str, list[Cell]]] = {}
    for cell in (cell for cell in cells if cell.competes and cell.name in done):
        contenders.setdefault(",".join(cell.settings.task), {}).setdefault(cell.label, []).append(cell)

    def score(repeats: list[Cell]) -> float:
        return mean(merit(done[cell.name], done[cell.name]["results"][0]) for cell in repeats)

    for task, by_label in contenders.items():
        ranked = sorted(by_label.values(), key=score, reverse=True)
        note(f"Picked for {task} on validation: {ranked[0][0].label} ({abs(score(ranked[0])):.3f})")
        for title, repeats in zip((WINNER, RUNNER_UP), ranked, strict=False):
            for cell in repeats:
                request = replace(cell.request, cell=cell.request.cell | {"test_on": "test"})
                yield Cell(title + cell.label, request, resolve(request))


def _merged(cell: Cell, done: dict[str, Results]) -> Request:
    """Merge the cell's specialists, and ask for the result to be scored."""
    if failed := [parent for parent in cell.parents if parent.name not in done]:
        raise UserError(f"Its specialist for {failed[0].settings.task[0]} failed.")
    adapters = [done[parent.name]["results"][0]["checkpoint"] for parent in cell.parents]
    data = {"tasks": {name: {"data": task.data} for name, task in cell.settings.tasks.items()}}
    flags = {key: value for key, value in cell.request.flags.items() if key not in ("train_size", "epochs")}
    request = replace(cell.request, flags=merged(flags, data))
    adapter = merge_adapters(adapters, str(cell.merge), None, request)
    return replace(request, flags=request.flags | {"adapter": str(adapter)})
