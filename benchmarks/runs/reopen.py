"""A finished run's system, ready to answer again."""

from pathlib import Path

from benchmarks.runs.folder import Results
from benchmarks.runs.run import Run
from datamodules.errors import UserError


def reopened(results: Results) -> Run:
    """With the run's own data, model and weights, or an error that says which has changed."""
    settings, checkpoint = results.settings, results["results"][0]["checkpoint"]
    tasks = {name: task.model_copy(update={"extra_metrics": []}) for name, task in settings.tasks.items()}
    run = Run(settings.model_copy(update={"tasks": tasks, "revision": results["model_revision"]}), check=False)
    for key, value in run.folder.inputs.items():
        if results[key] != value:
            raise UserError(f"The {key.replace('_', ' ')} of {results.folder} has changed since the run. Run it again.")
    if checkpoint and not Path(checkpoint).is_dir():
        # The run and its checkpoints may have been moved together.
        places = [folder / "checkpoints" / Path(checkpoint).name for folder in (Path(), *results.folder.parents)]
        if not (moved := next(filter(Path.is_dir, places), None)):
            raise UserError(f"The run's checkpoint {checkpoint} is gone. Put it into checkpoints/, or train again.")
        checkpoint = str(moved)
    run.load(checkpoint)
    return run
