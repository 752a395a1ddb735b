"""A run as this process meets it: alone, as a launcher, or as one of several."""

import os
from pathlib import Path

from benchmarks.runs.folder import Results, default_folder
from benchmarks.runs.launch import launch
from benchmarks.runs.run import Run
from benchmarks.runs.watchers import Watchers
from benchmarks.settings import RunSettings
from datamodules.errors import UserError
from lit_modules import distributed
from lit_modules.hardware import dtype_of


def run_here(settings: RunSettings, out: str | Path | None, watchers: Watchers) -> Results | None:
    """Only the first process of the first node gets the results."""
    if distributed.was_launched():
        return run_as_one_of_several(settings, out, watchers)
    if settings.num_nodes > 1:  # Every node must join, even if the run turns out to be finished.
        folder = Path(out) if out else default_folder(settings.model_copy(update={"dtype": dtype_of(settings)}))
        launch(settings, folder, watchers)
        return Results(folder) if os.environ["NODE_RANK"] == "0" else None
    return Run(settings, out, watchers=watchers).carry_out()


def run_as_one_of_several(settings: RunSettings, out: str | Path | None, watchers: Watchers) -> Results | None:
    with distributed.joined(settings):
        with distributed.rank_zero_first():
            run = Run(settings, out, check=distributed.rank() == 0, watchers=watchers)
        if run.folder.inputs != distributed.broadcast(lambda: run.folder.inputs):
            raise UserError("The nodes see different data or models. Give them the same files.")
        run.work()
        return None if distributed.rank() else Results(run.folder.path)
