"""From tasks.yaml, a --config file and flags to the settings of one run."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.layers import Layer, assignment, built_in, flattened, merged, nested, validated
from benchmarks.migrate import read_config
from benchmarks.overrides import checkpoint_overrides
from benchmarks.settings import RunSettings, run_settings
from datamodules.errors import UserError, unknown
from datamodules.section import Use
from datamodules.settings import TaskSettings
from lit_modules import methods
from lit_modules.adapters.card import Card, read_card
from lit_modules.settings import Endpoint, LanguageModelSettings, PredictionSettings, TrainingSettings

SECTIONS = ("tasks", "methods", "profiles", "studies")
KEYS = {
    *RunSettings.model_fields,
    *TaskSettings.model_fields,
    *(key for method in methods.BUILT_IN.values() for key in method.settings.model_fields),
    *SECTIONS,
    "about",
}


def names(value: Any) -> list[str]:
    """`a,b` or a list, without repeats."""
    parts = value if isinstance(value, list | tuple) else str(value or "").split(",")
    return list(dict.fromkeys(filter(None, (str(part).strip() for part in parts))))


@dataclass(frozen=True)
class Request:
    """What the user asked for, in rising order of precedence."""

    config: Layer = field(default_factory=dict)
    cell: Layer = field(default_factory=dict)
    flags: Layer = field(default_factory=dict)

    @classmethod
    def of(cls, config: str | os.PathLike | None = None, set: Any = (), **flags: Any) -> "Request":
        """`flags` are settings by name. `set` holds more, as `key=value` texts or by dotted key."""
        more = (
            [nested(set)] if isinstance(set, Mapping) else map(assignment, [set] if isinstance(set, str) else set or ())
        )
        given = {
            key: os.fspath(value) if isinstance(value, Path) else value
            for key, value in flags.items()
            if value is not None
        }
        data = given.pop("data", [])
        request = cls(read_config(Path(config)) if config else {}, {}, merged(nested(given), *more))
        request = replace(request, flags=merged(*map(request._data_layer, _listed(data)), request.flags))
        request.check()
        return request

    def _data_layer(self, entry: str) -> Layer:
        task, equals, path = entry.partition("=")
        if equals and task in self.declared("tasks"):
            return {"tasks": {task: {"data": path}}}
        if equals and task.isidentifier() and not Path(entry).exists():
            raise unknown("task in --data", task, self.declared("tasks"))
        return {"data": entry}

    @property
    def layers(self) -> tuple[Layer, Layer, Layer]:
        return self.config, self.cell, self.flags

    def declared(self, section: str) -> Layer:
        return merged(*(_section(layer, section) for layer in (built_in(), *self.layers)))

    def method(self, name: str) -> methods.Method:
        return methods.method_of(str(self.declared("methods")[_pick(self, "methods", "method", name)]["module"]))

    def chosen(self, key: str) -> Any:
        return merged(*self.layers).get(key)

    @property
    def profile_name(self) -> str:
        return _pick(self, "profiles", "profile", self.chosen("profile") or built_in()["defaults"]["profile"])

    def profile(self) -> Layer:
        return self.declared("profiles")[self.profile_name]

    def only(self, command: str, *keys: str) -> "Request":
        """Refuses a flag that the command would not act on."""
        for key in flattened(self.flags):
            if not set(key.split(".")) & set(keys):
                raise UserError(f"`{command}` cannot change '{key}'. It takes only {', '.join(keys)}. Leave it out.")
        return self

    def check(self) -> None:
        """A misspelt name is an error even where this run would not have read it."""
        for layer in (*self.layers, *self.declared("profiles").values()):
            self._check_scope(layer)

    def _check_scope(self, layer: Layer) -> None:
        if strays := layer.keys() - KEYS:
            # Users' classes are imported only now, when their settings may explain a key.
            modules = {str(entry["module"]) for entry in self.declared("methods").values() if "module" in entry}
            known = KEYS | {key for module in modules for key in methods.method_of(module).settings.model_fields}
            for key in strays - known:
                raise unknown("setting", key, known)
        for section, kind, needs in (("tasks", "task", "format"), ("methods", "method", "module")):
            declared = [name for name, entry in self.declared(section).items() if needs in entry]
            for name, entry in _section(layer, section).items():
                if name not in declared:
                    raise unknown(f"{kind} (a new one needs `{needs}`)", name, declared)
                self._check_scope(entry)


def _listed(data: Any) -> list[str]:
    if isinstance(data, Mapping):
        return [f"{task}={path}" for task, path in data.items()]
    return [str(entry) for entry in (data if isinstance(data, list | tuple) else [data])]


def _section(layer: Layer, section: str) -> Layer:
    entries = layer.get(section) or {}
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        hint = " To choose what to run, use `task` or `method`." if section in ("tasks", "methods") else ""
        raise UserError(f"`{section}` must map each name to its settings.{hint}")
    return entries


def scoped(layer: Layer, task: str, method: str) -> Iterator[Layer]:
    """A layer's settings for all, for the task, for the method, and for the two together."""
    for_task = _section(layer, "tasks").get(task, {})
    scopes = (
        layer,
        for_task,
        _section(layer, "methods").get(method, {}),
        _section(for_task, "methods").get(method, {}),
    )
    for scope in scopes:
        yield {key: value for key, value in scope.items() if key not in (*SECTIONS, "about")}


def _pick(request: Request, section: str, kind: str, name: Any) -> str:
    if str(name) not in request.declared(section):
        raise unknown(kind, name, request.declared(section))
    return str(name)


def resolve(request: Request, card: Card | None = None) -> RunSettings:
    """`card` brings a base and prompts, and by default is that of the requested adapter."""
    if adapter := request.chosen("adapter"):
        card = read_card(Path(str(adapter)).expanduser())
    tasks = names(request.chosen("task")) or list(card.prompts if card else ())
    if not tasks:
        raise UserError(f"Name a task with --task: {', '.join(request.declared('tasks'))}.")
    profile = request.profile()
    method = (
        request.chosen("method")
        or (request.chosen("predictions") and "predictions")
        or (card.method if card else _default_method(request, tasks[0]))
    )
    method = _pick(request, "methods", "method", method)
    keep_out = [name for name in sorted(names(request.chosen("keep_out"))) if name not in tasks]

    task_settings = {}
    shared = {}
    for task in (_pick(request, "tasks", "task", name) for name in tasks + keep_out):
        presets = _presets(profile, task, method)
        if len(tasks) > 1:  # One adapter serves the mix, so no task's own recipe applies.
            presets = _presets(profile, "", method) | {
                key: presets[key] for key in presets.keys() & TaskSettings.model_fields
            }
        asked = merged(*(scope for layer in request.layers for scope in scoped(layer, task, method)))
        method_settings = methods.method_of(str(merged(presets, asked)["module"])).settings
        overrides = checkpoint_overrides(card, task, asked, method_settings) if card else {}
        values = merged(presets, overrides, _without_search(asked), asked)
        task_values = {key: values.pop(key) for key in list(values) if key in TaskSettings.model_fields}
        metrics_chosen = any("metrics" in scope for scope in (asked, *scoped(profile, task, method)))
        task_settings[task] = _task_settings(task_values, metrics_chosen)
        if task in tasks:
            shared[task] = values | {"method": method}
    values = _agreed(shared) | {
        "task": tasks,
        "keep_out": keep_out,
        "method": method,
        "profile": request.profile_name,
    }
    return _checked(run_settings(values | {"tasks": task_settings}), request, card)


def unused_flags(request: Request, settings: RunSettings) -> list[str]:
    """Gives the flags' settings that have no effect on this run."""
    conditions = settings.conditions(settings.tasks.values())
    unused = []
    for key in sorted(request.flags.keys() - set(SECTIONS)):
        section = TaskSettings if key in TaskSettings.model_fields else type(settings)
        if key not in section.model_fields or not section.is_used(key, conditions):
            unused.append(key)
    return unused


def _without_search(asked: Layer) -> Layer:
    """A value that the user gives takes the place of a method's grid for it."""
    fields = TrainingSettings.model_fields["search"].default.model_dump()
    return {"search": {key: [] for key in fields if key in asked}}


def _task_settings(values: Layer, metrics_chosen: bool) -> TaskSettings:
    kind = values["format"].get("kind") if isinstance(values.get("format"), dict) else None
    paths = {key: _absolute(values[key]) for key in ("photos", "catalogue", "queries") if values.get(key)}
    if values.get("data", "demo") not in ("demo", "official"):
        paths["data"] = _absolute(values["data"])
    settings = _completed(validated(TaskSettings, merged(built_in()["kinds"].get(str(kind), {}), values, paths)))
    if settings.gains and settings.format.kind != "grade" and not settings.label_gains:
        raise UserError(f"`gains` must have a number for each label: {', '.join(settings.format.labels[:50])}.")
    if not metrics_chosen:
        settings = settings.model_copy(update={"metrics": _telling_metrics(settings)})
    if "split" in values or not Path(settings.data).is_file():
        return settings
    from datamodules.sources.choose import default_split

    return settings.model_copy(update={"split": default_split(settings)})


def _telling_metrics(task: TaskSettings) -> list[str]:
    """Among k candidates every ranking has a recall@k of 1, and NDCG is the same at any larger cut."""
    if task.format.kind != "ranking" or task.candidates == "all":
        return task.metrics
    cuts = {name: int(name.partition("@")[2]) for name in task.metrics if name.startswith(("recall@", "ndcg@"))}
    widest = min((cut for cut in cuts.values() if cut >= task.candidates), default=None)
    trivial = {name for name, cut in cuts.items() if cut >= task.candidates and name != f"ndcg@{widest}"}
    return [name for name in task.metrics if name not in trivial] or task.metrics


def _completed(settings: TaskSettings) -> TaskSettings:
    """A task that lists no labels has those of its table, and likewise for grades and paired fields."""
    if not settings.is_open:
        return settings
    from datamodules.sources.choose import open_settings

    return validated(TaskSettings, merged(settings.model_dump(exclude_unset=True), open_settings(settings)))


def _default_method(request: Request, task: str) -> str:
    layers = ({"tasks": built_in()["tasks"]}, request.profile(), *request.layers)
    given = merged(built_in()["defaults"], *(scope for layer in layers for scope in scoped(layer, task, "")))
    return given["method"]


def _presets(profile: Layer, task: str, method: str) -> Layer:
    stock = {section: built_in()[section] for section in ("tasks", "methods")}
    return merged(*(scope for layer in (stock, profile) for scope in scoped(layer, task, method)))


def _absolute(path: Any) -> str:
    return str(Path(str(path)).expanduser().resolve())


def _agreed(by_task: Mapping[str, Layer]) -> Layer:
    (first, values), *others = by_task.items()
    for other, their_values in others:
        ours = flattened(values)
        theirs = flattened(their_values)
        for key in ours.keys() | theirs.keys():
            if ours.get(key) != theirs.get(key):
                raise UserError(
                    f"{first} and {other} ask for different values of '{key}'. Choose one with --set {key}=..."
                )
    return values


def _checked(settings: RunSettings, request: Request, card: Card | None) -> RunSettings:
    """Refuses settings that conflict, and spells out paths, so that config.yaml works from any folder."""
    changes: Layer = {}
    if settings.trains and any(settings.tasks[task].shots for task in settings.task):
        raise UserError(f"'{settings.method}' trains, so it takes no shots. Use --method few-shot.")
    if card and settings.adapter:
        _check_adapter(settings, request, card)
        changes["adapter"] = _absolute(settings.adapter)
    for key in request.flags.keys() & TaskSettings.keys_for(Use.TABLE):
        if not any(Path(task.data).is_file() for task in settings.tasks.values()):
            raise UserError(f"'{key}' is for a table, and this run reads none. Leave it out, or pass one to --data.")
    if request.chosen("predictions"):
        if not isinstance(settings, PredictionSettings):
            raise UserError("--predictions scores a file and runs no model. Leave --method and --adapter out.")
        changes["predictions"] = _absolute(settings.predictions)
    if settings.strategy == "fsdp" and (not isinstance(settings, LanguageModelSettings) or settings.load_in_8bit):
        raise UserError("fsdp shards the frozen weights of an unquantised causal model. Use --strategy ddp.")
    if (request.chosen("api") or settings.served) and (settings.learns or card or settings.kind != "causal"):
        raise UserError("--api serves only methods that train nothing, such as zero-shot or vst, with no adapter.")
    if isinstance(settings, LanguageModelSettings):
        changes |= _server_model(settings, request)
    if not settings.served and settings.model and (folder := Path(settings.model).expanduser()).is_dir():
        changes["model"] = str(folder.resolve())
    return settings.model_copy(update=changes)


def _check_adapter(settings: RunSettings, request: Request, card: Card) -> None:
    if not (settings.module == card.training.get("module") or settings.kind == card.model_kind == "causal"):
        raise UserError(
            f"{settings.adapter} was trained by '{card.method}', not '{settings.method}'. Leave --method out."
        )
    for flag in request.flags.keys() & {"train_size", "epochs"}:
        raise UserError(f"--adapter trains nothing, so --{flag.replace('_', '-')} conflicts with it. Leave one out.")


def _server_model(settings: LanguageModelSettings, request: Request) -> Layer:
    """Checks the servers' addresses. A named endpoint brings its model, unless a flag gives one."""
    if (api := settings.summaries.api) and api not in settings.endpoints:
        validated(Endpoint, {"url": api}, "summaries.api.")
    if not settings.api:
        return {}
    if settings.api not in settings.endpoints:
        if settings.endpoints and "/" not in settings.api:
            raise unknown("endpoint", settings.api, settings.endpoints)
        validated(Endpoint, {"url": settings.api}, "api.")
    if settings.endpoint.model and "model" not in request.flags | request.cell:
        return {"model": settings.endpoint.model}
    return {}
