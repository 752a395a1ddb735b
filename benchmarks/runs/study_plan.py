"""A study's points, spelt out as runs."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.config import Request, names, resolve
from benchmarks.layers import Layer, merged, nested
from benchmarks.runs.folder import RESULTS
from benchmarks.runs.study_grid import Study, declared_study, joins_studies, points_of, takes_causal_model
from benchmarks.settings import RunSettings
from datamodules.errors import UserError, unknown
from datamodules.hashing import digest
from lit_modules.settings import HybridSettings, check_merge_method


@dataclass(frozen=True)
class Cell:
    label: str
    request: Request
    settings: RunSettings
    merge: str | None = None
    parents: tuple["Cell", ...] = ()
    competes: bool = False
    role: str | None = None
    """It is `winner` or `runner-up` for a cell that the study has picked."""

    @property
    def name(self) -> str:
        parents = [parent.name for parent in self.parents]
        merging = self.settings.merging.model_dump() if self.merge else None
        key = digest([self.settings.identity(), self.merge, merging, parents])[:10]
        return f"{'+'.join(self.settings.task)}-{self.merge or self.settings.method}-{key}"

    def described(self, folder: Path) -> dict[str, Any]:
        sizes = [self.settings.tasks[task].train_size for task in self.settings.task]
        size = min((size for size in sizes if size != "all"), default="all")  # A mix takes as many of each task.
        return {
            "system": self.label,
            "tasks": ",".join(self.settings.task),
            "model": self.settings.model,
            "train size": size if self.settings.trains and not self.merge else None,
            "seed": self.settings.seed,
            "state": "done" if (folder / self.name / RESULTS).exists() else "to run",
        }


def plan(name: str, request: Request, seeds: int | None) -> list[Cell]:
    """Every run of the study, each once, and each merge after its specialists."""
    study = declared_study(name, request)
    if (seeds := study.seeds if seeds is None else seeds) < 1:
        raise UserError("--seeds must be at least 1.")
    # --task and --method choose among the cells that name theirs, and fill in for those that do not.
    wanted = {key: names(request.chosen(key)) for key in ("task", "method")}
    for key, section in (("task", "tasks"), ("method", "methods")):
        for stray in set(wanted[key]) - set(request.declared(section)):
            raise unknown(key, stray, request.declared(section))
    points = points_of(study, request, seeds)
    several_kinds = len({takes_causal_model(request, point) for point in points}) > 1
    cells: dict[str, Cell] = {}
    for point in points:
        of_tasks = _for_tasks(merged(nested(study.settings), nested(point)), wanted["task"])
        if of_tasks is None or (layer := _for_methods(of_tasks, wanted["method"], study, request)) is None:
            continue
        flags = {key: value for key, value in request.flags.items() if not (key in wanted and key in layer)}
        if study.picks or (several_kinds and not takes_causal_model(request, point)):
            flags.pop("model", None)
        for repeat in range(seeds):
            for cell in _cells(replace(request, flags=flags), dict(layer), point, repeat):
                cells.setdefault(cell.name, replace(cell, competes=study.picks))
    return list(cells.values())


def _for_tasks(layer: Layer, wanted: list[str]) -> Layer | None:
    """A mix shrinks to the wanted tasks, unless too few are left to mix."""
    if not wanted or "task" not in layer:
        return layer
    tasks = [task for task in names(layer["task"]) if task in wanted]
    if len(tasks) < min(2, len(names(layer["task"]))):
        return None
    apart = names(layer.get("keep_out"))
    keep_out = [task for task in wanted if apart and (task in apart or joins_studies(task))]
    return layer | {"task": tasks, "keep_out": keep_out}


def _for_methods(layer: Layer, wanted: list[str], study: Study, request: Request) -> Layer | None:
    if not wanted or ("method" not in layer and not study.each_task):
        return layer
    if "method" in layer:
        return layer if layer["method"] in wanted else None
    # Such a cell is the tuned language model's, whichever other cells are chosen too.
    hybrid = [name for name in wanted if issubclass(request.method(name).settings, HybridSettings)]
    return layer | {"method": hybrid[0]} if hybrid else None


def folder_for(name: str, cells: list[Cell]) -> Path:
    """The same for any number of seeds, so that asking for more reuses the runs that are done."""
    first_seed = [cell.name for cell in cells if cell.settings.seed == cells[0].settings.seed]
    safe_name = re.sub(r"\W", "-", name)
    return Path("runs", f"study-{safe_name}-{digest(first_seed)[:10]}")


def _written(value: Any) -> str:
    return "+".join(map(str, value)) if isinstance(value, list) else str(value)


def _cells(request: Request, layer: Layer, point: Layer, repeat: int) -> list[Cell]:
    merge = layer.pop("merge", None)
    paper_size = layer.pop("paper_train_size", None)
    named = layer.pop("label", None)
    paper_model = layer.pop("paper_model", None)
    if paper_model and request.profile_name == "paper" and not (request.chosen("model") or request.chosen("api")):
        layer["model"] = paper_model
        point = {**point, "model": Path(paper_model).name}
    request = replace(request, cell=layer)
    request.check()
    served = request.flags.get("api")
    if served:  # A server can answer only the cells that train nothing, and --model is its model.
        local = replace(
            request, flags={key: value for key, value in request.flags.items() if key not in ("api", "model")}
        )
        request = local if resolve(local).learns else request
    first = resolve(request)
    if paper_size:
        size = max(1, round(float(paper_size) * first.study_scale))
        request = replace(request, cell=layer | {"train_size": size})
        point = {**point, "train_size": size}
    request = replace(request, flags=request.flags | {"seed": first.seed + repeat})
    settings = resolve(request)

    hidden = {"task", "method", "merge", "paper_train_size", "paper_model", "test_on", *request.flags} - (
        {"seed"} & point.keys()
    )
    shown = {key: f" {key}={_written(value)}" for key, value in point.items() if key not in hidden}
    details = f" {named}" if named else "".join(shown.values())
    if not merge:
        return [
            Cell(
                (settings.method if len(settings.task) == 1 else f"mixed {settings.method}") + details,
                request,
                settings,
            )
        ]
    check_merge_method(merge)
    if len(settings.task) < 2 or not settings.trains:
        raise UserError("A cell with `merge` needs several tasks and a method that trains adapters.")
    parents = []
    training_details = details if named else "".join(shown[key] for key in shown if not key.startswith("merging."))
    for task in settings.task:
        alone = replace(request, flags=request.flags | {"task": task, "keep_out": settings.task + settings.keep_out})
        parents.append(Cell(f"specialist{training_details}", alone, resolve(alone)))
    members = f" of {'+'.join(settings.task)}" if len(settings.task) == 2 else ""
    return [*parents, Cell(f"{merge}{members}{details}", request, settings, merge, tuple(parents))]
