"""A finished run's system, ready to answer again."""

from pathlib import Path

from benchmarks.runs.assembly import system_class
from benchmarks.runs.folder import Results
from benchmarks.runs.run import Run
from benchmarks.settings import run_settings
from datamodules.errors import UserError
from datamodules.task import Task
from lit_modules.adapters.card import weights_hash
from lit_modules.pretrained import locate
from lit_modules.settings import PredictionSettings
from lit_modules.system import System
from lit_modules.trainable import Trainable


def checkpoint_of(results: Results) -> Path | None:
    if not (stored := results.checkpoint):
        return None
    # The run and its checkpoints may have been moved together.
    beside = (folder / "checkpoints" / Path(stored).name for folder in (Path(), *results.folder.parents))
    if not (found := next(filter(Path.is_dir, [Path(stored), *beside]), None)):
        raise UserError(f"The run's checkpoint {stored} is gone. Put it into checkpoints/, or train again.")
    if (expected := results["adapter_hash"] or results["card"].get("weights")) and expected != weights_hash(found):
        raise UserError(f"The weights in {found} have changed since the run. Restore them, or run it again.")
    return found


def _member_beside(results: Results, member: Path) -> str:
    """The folder of `choose` holds the runs that its winner is made of, and may have been moved."""
    return str(next(filter(Path.is_dir, [results.folder / member.parent.name / member.name]), member))


def reopened(results: Results, needs_data: bool = True, **changes: object) -> System:
    """The run's data is read only where answers depend on it: for items, worked examples and floors."""
    stored = results.settings
    if isinstance(stored, PredictionSettings):
        raise UserError(f"{results.folder} scored a file of answers, so it has no model. Pass another run.")
    checkpoint = checkpoint_of(results)
    tasks = {name: task.model_copy(update={"extra_metrics": []}) for name, task in stored.tasks.items()}
    alone = {"device": "cpu" if stored.device == "cpu" else "auto", "devices": 1, "num_nodes": 1, "strategy": "auto"}
    loaded = {"tasks": tasks, "revision": results["model_revision"], "adapter": None, "learns": stored.trains}
    if members := getattr(stored, "members", None):
        loaded["members"] = [_member_beside(results, Path(member)) for member in members]
    settings = run_settings(stored.model_dump() | alone | loaded | changes)
    bare = {name: Task(name, tasks[name], settings.split_seed, settings.seed) for name in settings.task}
    if needs_data and (
        settings.kind == "floors" or any(task.has_items or task.settings.shots for task in bare.values())
    ):
        run = Run(settings, check=False)
        if run.folder.inputs["data_fingerprint"] != results["data_fingerprint"]:
            raise UserError(f"The data of {results.folder} has changed since the run. Run it again.")
        system = run.system
        if not system:
            best = max(results.method_results or results["results"], key=results.merit)
            system = next(floor for floor in run.floors if floor.name == best["system"])
        base = run.base
    else:
        system = system_class(settings)(settings.method, settings, bare)
        base = locate(settings.model, settings.revision) if settings.needs_model and not settings.served else None
    if base and base.revision != results["model_revision"]:
        raise UserError(f"The model {settings.model} has changed since the run. Restore it, or run again.")
    system.load(base)
    system.thresholds = {
        row["task"]: row.get("threshold") for row in results["results"] if row["system"] == system.name
    }
    if checkpoint and isinstance(system, Trainable):
        system.load_weights(checkpoint)
    return system.eval()
