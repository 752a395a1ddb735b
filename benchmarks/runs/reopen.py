"""A finished run's system, ready to answer again."""

from pathlib import Path

from benchmarks.config import FLOORS_ONLY
from benchmarks.runs.folder import Results, merit
from benchmarks.runs.run import Run, system_class
from datamodules.errors import UserError
from datamodules.task import Task
from lit_modules.adapters.card import weights_hash
from lit_modules.hardware import tune_memory
from lit_modules.learner import Learner
from lit_modules.pretrained import locate
from lit_modules.system import System


def checkpoint_of(results: Results) -> Path | None:
    if not (stored := results["results"][0]["checkpoint"]):
        return None
    # The run and its checkpoints may have been moved together.
    places = [
        Path(stored),
        *(folder / "checkpoints" / Path(stored).name for folder in (Path(), *results.folder.parents)),
    ]
    if not (found := next(filter(Path.is_dir, places), None)):
        raise UserError(f"The run's checkpoint {stored} is gone. Put it into checkpoints/, or train again.")
    if (expected := results["adapter_hash"] or results["card"].get("weights")) and expected != weights_hash(found):
        raise UserError(f"The weights in {found} have changed since the run. Restore them, or run it again.")
    return found


def reopened(results: Results, needs_data: bool = True, **changes: object) -> System:
    """The run's data is read only where answers depend on it: for items, worked examples and floors."""
    stored = results.settings
    if stored.predictions:
        raise UserError(f"{results.folder} scored a file of answers, so it has no model. Pass another run.")
    checkpoint = checkpoint_of(results)
    tasks = {name: task.model_copy(update={"extra_metrics": []}) for name, task in stored.tasks.items()}
    alone = {
        "tasks": tasks,
        "revision": results["model_revision"],
        "device": "cpu" if stored.device == "cpu" else "auto",
        "devices": 1,
        "num_nodes": 1,
    }
    settings = stored.model_copy(update={**alone, "adapter": None, "strategy": "auto", **changes})
    bare = {name: Task(name, tasks[name], settings.split_seed, settings.seed) for name in settings.task}
    floors_only = settings.module == FLOORS_ONLY
    if needs_data and (floors_only or any(task.has_items or task.settings.shots for task in bare.values())):
        run = Run(settings.model_copy(update={"learns": stored.trains}), check=False)
        if run.folder.inputs["data_fingerprint"] != results["data_fingerprint"]:
            raise UserError(f"The data of {results.folder} has changed since the run. Run it again.")
        best = max(results["results"], key=lambda result: merit(results, result))
        system = run.system or next(floor for floor in run.floors if floor.name == best["system"])
        base = run.base
    else:
        tune_memory()
        system = system_class(settings)(settings.method, settings, bare)
        base = locate(settings.model, settings.revision) if system.needs_model else None
    if base and base.revision != results["model_revision"]:
        raise UserError(f"The model {settings.model} has changed since the run. Restore it, or run again.")
    system.prepare(base)
    if checkpoint and isinstance(system, Learner):
        system.restore(checkpoint)
    return system.eval()
