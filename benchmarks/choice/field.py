"""Who takes part in `choose`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.choice.race import Contender, changed, writes
from benchmarks.config import Request, names, resolve
from benchmarks.layers import built_in
from benchmarks.settings import RunSettings

VALIDATION_ROWS = 3000
VALIDATION_ROWS_OF_A_WRITER = 200
CHECKING_FLOORS = ("random", "blind", "blind-title", "linear")
"""They expose shortcuts, or race as a method."""


def without(request: Request, *keys: str) -> Request:
    """The keys leave the config as well as the flags."""
    config, flags = ({key: layer[key] for key in layer if key not in keys} for layer in (request.config, request.flags))
    return replace(request, config=config, flags=flags)


def local(request: Request) -> Request:
    """Gives the request without what is meant for some contenders only, or for the race as a whole."""
    return without(request, "api", "model", "predictions", "devices", "wandb")


def _on_validation(request: Request, method: str, **flags: object) -> Request:
    request = changed(local(request), method=method, test_on="validation", floors=[], **flags)
    settings = resolve(request)
    # With its own model, `encoder` chooses nothing between epochs, and scoring thousands of rows there only takes time.
    only_logs = method == "encoder" and not (
        flags or request.chosen("validation_size") or getattr(settings, "keeps_best", False)
    )
    if only_logs and not settings.tasks[settings.task[0]].format.positive:
        request = changed(request, validation_size=0)
    return changed(request, limit=VALIDATION_ROWS_OF_A_WRITER if writes(settings) else VALIDATION_ROWS)


def floors(request: Request, settings: RunSettings) -> Request:
    listed = settings.tasks[settings.task[0]].floors
    racing = [name for name in listed if name not in CHECKING_FLOORS] or listed[:1]
    return changed(_on_validation(request, "floors"), floors=racing)


def _safe(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)


def contenders(request: Request, settings: RunSettings) -> Iterator[Contender]:
    """Gives them from the cheapest. As in `run`, --model names the server's model if there is one."""
    asked = [method for method in names(request.chosen("method")) if method != "floors"]
    kind = settings.tasks[settings.task[0]].format.kind
    methods = asked if request.chosen("method") else built_in()["contenders"][kind]
    servers = names(request.chosen("api"))
    models = names(request.chosen("model"))
    causal = [method for method in methods if request.method(method).settings.kind in ("causal", "fused")]
    for method in methods:
        takes_model = method in causal or (not causal and request.method(method).needs_model)
        choices = [{"model": model} for model in models] if takes_model and not servers else []
        for number, choice in enumerate(choices or [{}], start=1):
            name = f"{method}-{_safe(Path(choice['model']).name)}-{number}" if len(choices) > 1 else method
            yield Contender(name, _on_validation(request, method, **choice))
        if method in causal and not resolve(_on_validation(request, method)).learns:
            for server in servers:
                for choice in [{"model": model} for model in models] or [{}]:
                    name = _safe(" ".join([method, "at", server.rpartition("//")[2], *choice.values()]))
                    yield Contender(name, _on_validation(request, method, api=server, **choice))
