"""A study's grids, spelt out as runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from benchmarks.config import LANGUAGE_MODEL, Request, is_causal, names, resolve
from benchmarks.layers import Layer, built_in, merged, nested, validated
from benchmarks.runs.folder import RESULTS
from benchmarks.settings import RunSettings
from datamodules.errors import UserError, unknown
from datamodules.hashing import digest
from datamodules.settings import Section
from lit_modules.settings import check_merge_method

MOST_CELLS = 10_000
SPECIALIST = "specialist"
HYBRID = ("lit_modules.llm.hybrid:HybridModel", "lit_modules.llm.per_candidate:PerCandidate")


class Study(Section):
    about: str = ""
    group: str | None = None
    """A name under which several studies run together."""
    each_task: list[str] = []
    """The tasks that the grids are repeated for. The first takes any folder, and the others are the paper's."""
    picks: bool = False
    """Whether the cells compete on validation, after which the best two are tested."""
    seeds: int = 1
    settings: dict[str, Any] = {}
    """For every cell."""
    grids: Annotated[list[dict[str, Any]], Field(min_length=1)]
    """In each, a list is a setting's alternatives, and every combination is a cell."""


@dataclass(frozen=True)
class Cell:
    label: str
    request: Request
    settings: RunSettings
    merge: str | None = None
    parents: tuple["Cell", ...] = ()
    competes: bool = False

    @property
    def name(self) -> str:
        parents = [parent.name for parent in self.parents]
        merging = self.settings.merging.model_dump() if self.merge else None
        key = digest([self.settings.identity(), self.merge, merging, parents])[:10]
        return f"{'+'.join(self.settings.task)}-{self.merge or self.settings.method}-{key}"

    def described(self, folder: Path) -> dict[str, Any]:
        sizes = {str(self.settings.tasks[task].train_size) for task in self.settings.task}
        return {
            "system": self.label,
            "tasks": ",".join(self.settings.task),
            "model": self.settings.model,
            "train size": "/".join(sorted(sizes)) if self.settings.trains and not self.merge else None,
            "seed": self.settings.seed,
            "state": "done" if (folder / self.name / RESULTS).exists() else "to run",
        }


def group_of(name: str) -> list[str]:
    return [each for each, study in built_in()["studies"].items() if study.get("group") == name]


def _answer_kinds(request: Request) -> dict[str, str | None]:
    return {name: entry.get("format", {}).get("kind") for name, entry in request.declared("tasks").items()}


def _tasks_of(study: Study, request: Request, wanted: list[str]) -> list[str]:
    kinds = _answer_kinds(request)
    if wanted:
        return [task for task in wanted if kinds[task] == kinds.get(study.each_task[0])]
    official = (request.chosen("data") or request.profile().get("data")) == "official"
    return study.each_task[1:] if official and study.each_task[1:] else study.each_task[:1]


def _with_own_tasks(points: list[Layer], request: Request, wanted: list[str]) -> list[Layer]:
    """A user's task that no cell names joins each mix and pair, and follows the first task of its kind."""
    kinds = _answer_kinds(request)
    for task in (name for name in wanted if name not in built_in()["tasks"]):
        cells = [(point, names(point.get("task"))) for point in points]
        if any(task in tasks for _, tasks in cells):
            continue
        model = next((tasks for _, tasks in cells if len(tasks) == 1 and kinds.get(tasks[0]) == kinds[task]), None)
        points = [point | {"task": [*tasks, task]} if len(tasks) > 2 else point for point, tasks in cells]
        points += [point | {"task": task} for point, tasks in cells if tasks == model]
        points += [point | {"task": [other, task]} for point, tasks in cells if len(tasks) == 2 for other in tasks]
    return points


def plan(name: str, request: Request, seeds: int | None) -> list[Cell]:
    """Every run of the study, each once, and each merge after its specialists."""
    declared = request.declared("studies")
    if name not in declared:
        raise unknown(
            "study", name, [*declared, *filter(None, (study.get("group") for study in built_in()["studies"].values()))]
        )
    study = validated(Study, declared[name], f"studies.{name}.")
    if (seeds := study.seeds if seeds is None else seeds) < 1:
        raise UserError("--seeds must be at least 1.")
    # --task and --method choose among the cells that name theirs, and fill in for those that do not.
    wanted = {key: names(request.chosen(key)) for key in ("task", "method")}
    for key, section in (("task", "tasks"), ("method", "methods")):
        for stray in set(wanted[key]) - set(request.declared(section)):
            raise unknown(key, stray, request.declared(section))
    points = [point for grid in study.grids for point in _points(grid, seeds)]
    if study.picks:
        choices = {
            "task": wanted["task"],
            "method": wanted["method"],
            "model": names(
                request.chosen("model") or request.chosen("shortlist") or request.profile().get("shortlist")
            ),
        }
        grid = {key: values for key, values in choices.items() if values}
        points = [own | point for own in _points(grid, seeds) for point in points]
        request = replace(request, flags={key: value for key, value in request.flags.items() if key != "model"})
        points = [
            own if _takes_causal_model(request, own) else {key: own[key] for key in own if key != "model"}
            for own in points
        ]
    points = _with_own_tasks(points, request, wanted["task"])
    if study.each_task:
        points = [{"task": task, **point} for task in _tasks_of(study, request, wanted["task"]) for point in points]
    several_kinds = len({_takes_causal_model(request, point) for point in points}) > 1
    own_tasks = set(wanted["task"]) - built_in()["tasks"].keys()
    cells: dict[str, Cell] = {}
    for point in points:
        layer = merged(nested(study.settings), nested(point))
        if wanted["task"] and "task" in layer:
            # A mix shrinks to the chosen tasks, unless too few are left to mix.
            tasks = [task for task in names(layer["task"]) if task in wanted["task"]]
            if len(tasks) < min(2, len(names(layer["task"]))):
                continue
            layer |= {
                "task": tasks,
                "keep_out": [
                    task
                    for task in wanted["task"]
                    if layer.get("keep_out") and task in (*names(layer["keep_out"]), *own_tasks)
                ],
            }
        if wanted["method"] and layer.get("method", wanted["method"][0]) not in wanted["method"]:
            continue
        if wanted["method"] and "method" not in layer and study.each_task:
            # Such a cell is the tuned language model's, whichever other cells are chosen too.
            hybrid = [name for name in wanted["method"] if request.declared("methods")[name]["module"] in HYBRID]
            if not hybrid:
                continue
            layer["method"] = hybrid[0]
        flags = {key: value for key, value in request.flags.items() if not (key in wanted and key in layer)}
        if several_kinds and not _takes_causal_model(request, point):
            flags.pop("model", None)
        own = replace(request, flags=flags)
        for repeat in range(seeds):
            for cell in _cells(own, dict(layer), point, repeat):
                cells.setdefault(cell.name, replace(cell, competes=study.picks))
    return list(cells.values())


def folder_for(name: str, cells: list[Cell]) -> Path:
    """The same for any number of seeds, so that asking for more reuses the runs that are done."""
    first_seed = [cell.name for cell in cells if cell.settings.seed == cells[0].settings.seed]
    safe_name = re.sub(r"\W", "-", name)
    return Path("runs", f"study-{safe_name}-{digest(first_seed)[:10]}")


def _points(grid: Layer, seeds: int) -> Iterator[Layer]:
    choices = [value if isinstance(value, list) else [value] for value in grid.values()]
    for count, values in enumerate(product(*choices), start=1):
        if count * seeds > MOST_CELLS:
            raise UserError(f"A grid may hold {MOST_CELLS:,} runs at most. Split the study.")
        yield dict(zip(grid, values, strict=True))


def _takes_causal_model(request: Request, point: Layer) -> bool:
    module = request.declared("methods").get(str(point.get("method")), {}).get("module", LANGUAGE_MODEL)
    return is_causal(module)


def _written(value: Any) -> str:
    return "+".join(map(str, value)) if isinstance(value, list) else str(value)


def _cells(request: Request, layer: Layer, point: Layer, repeat: int) -> list[Cell]:
    merge, paper_size = layer.pop("merge", None), layer.pop("paper_train_size", None)
    named, paper_model = layer.pop("label", None), layer.pop("paper_model", None)
    if paper_model and request.profile_name == "paper" and not (request.chosen("model") or request.chosen("api")):
        layer["model"], point = paper_model, {**point, "model": Path(paper_model).name}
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
        request, point = replace(request, cell=layer | {"train_size": size}), {**point, "train_size": size}
    request = replace(request, flags=request.flags | {"seed": first.seed + repeat})
    settings = resolve(request)

    hidden = {"task", "method", "merge", "paper_train_size", "paper_model", "test_on", *request.flags} - (
        {"seed"} & point.keys()
    )
    details = "".join(f" {key}={_written(value)}" for key, value in point.items() if key not in hidden)
    details = f" {named}" if named else details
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
    training_details = "".join(f" {part}" for part in details.split() if not part.startswith("merging."))
    for task in settings.task:
        alone = replace(request, flags=request.flags | {"task": task, "keep_out": settings.task + settings.keep_out})
        parents.append(Cell(SPECIALIST + training_details, alone, resolve(alone)))
    members = f" of {'+'.join(settings.task)}" if len(settings.task) == 2 else ""
    return [*parents, Cell(f"{merge}{members}{details}", request, settings, merge, tuple(parents))]
