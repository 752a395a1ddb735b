"""A study as it is declared, and its grids as points: the settings of one cell each."""

from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any

from pydantic import Field

from benchmarks.config import Request, names
from benchmarks.layers import Layer, built_in, validated
from datamodules.errors import UserError, unknown
from datamodules.section import Section
from lit_modules.settings import LanguageModelSettings

MAX_CELLS = 10_000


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


def group_of(name: str, request: Request) -> list[str]:
    return [each for each, study in request.declared("studies").items() if study.get("group") == name]


def declared_study(name: str, request: Request) -> Study:
    declared = request.declared("studies")
    if name not in declared:
        groups = filter(None, (study.get("group") for study in declared.values()))
        raise unknown("study", name, [*declared, *groups])
    return validated(Study, declared[name], f"studies.{name}.")


def points_of(study: Study, request: Request, seeds: int) -> list[Layer]:
    points = [point for grid in study.grids for point in _points(grid, seeds)]
    tasks = names(request.chosen("task"))
    if study.picks:
        points = list(_contenders(points, request, seeds))
    points = _with_own_tasks(points, request, tasks)
    if study.each_task:
        points = [{"task": task, **point} for task in _tasks_of(study, request, tasks) for point in points]
    return points


def _contenders(points: list[Layer], request: Request, seeds: int) -> Iterator[Layer]:
    """Gives the points for each wanted task and method, with each model that suits the method."""
    models = request.chosen("model") or request.chosen("shortlist") or request.profile().get("shortlist")
    choices = {"task": names(request.chosen("task")), "method": names(request.chosen("method")), "model": names(models)}
    grid = {key: values for key, values in choices.items() if values}
    crossed = [chosen | point for chosen in _points(grid, seeds) for point in points]
    # --model means causal models, unless no method takes one.
    for_all = request.chosen("model") and not any(takes_causal_model(request, point) for point in crossed)
    for point in crossed:
        takes_model = for_all or takes_causal_model(request, point)
        yield {key: value for key, value in point.items() if key != "model" or takes_model}


def _answer_kinds(request: Request) -> dict[str, str | None]:
    return {name: entry.get("format", {}).get("kind") for name, entry in request.declared("tasks").items()}


def _tasks_of(study: Study, request: Request, wanted: list[str]) -> list[str]:
    kinds = _answer_kinds(request)
    if wanted:
        return [task for task in wanted if kinds[task] == kinds.get(study.each_task[0])]
    official = (request.chosen("data") or request.profile().get("data")) == "official"
    return study.each_task[1:] if official and study.each_task[1:] else study.each_task[:1]


def joins_studies(task: str) -> bool:
    """Tells whether the task is one that the built-in studies leave out: the user's own, or none of the papers'."""
    studies = built_in()["studies"].values()
    named = [grid.get("task", []) for study in studies for grid in study["grids"]]
    named += [study.get("each_task", []) for study in studies]
    return not any(task in names(tasks) for tasks in named)


def _with_own_tasks(points: list[Layer], request: Request, wanted: list[str]) -> list[Layer]:
    """A task that no cell names joins each mix and pair, and follows the first task of its kind.

    Where there is none of its kind, it follows the first label task with its language models.
    """
    kinds = _answer_kinds(request)
    for task in filter(joins_studies, wanted):
        cells = [(point, names(point.get("task"))) for point in points]
        if any(task in tasks for _, tasks in cells):
            continue
        first_of = {kinds.get(tasks[0]): tasks for _, tasks in reversed(cells) if len(tasks) == 1}
        followed = [point for point, tasks in cells if tasks == first_of.get(kinds[task])] or [
            point for point, tasks in cells if tasks == first_of.get("label") and takes_causal_model(request, point)
        ]
        points = [point | {"task": [*tasks, task]} if len(tasks) > 2 else point for point, tasks in cells]
        points += [point | {"task": task} for point in followed]
        points += [point | {"task": [other, task]} for point, tasks in cells if len(tasks) == 2 for other in tasks]
        points = list({repr(point): point for point in points}.values())
    return points


def _points(grid: Layer, seeds: int) -> Iterator[Layer]:
    choices = [value if isinstance(value, list) else [value] for value in grid.values()]
    for count, values in enumerate(product(*choices), start=1):
        if count * seeds > MAX_CELLS:
            raise UserError(f"A grid may hold {MAX_CELLS:,} runs at most. Split the study.")
        yield dict(zip(grid, values, strict=True))


def takes_causal_model(request: Request, point: Layer) -> bool:
    return "method" not in point or issubclass(request.method(point["method"]).settings, LanguageModelSettings)
