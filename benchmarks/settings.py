"""The settings of a run: its own, joined with those of its method, under flat keys."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat

from benchmarks.layers import validated
from datamodules.section import RESULTS, Section, Use
from datamodules.settings import TaskSettings
from lit_modules import methods
from lit_modules.settings import MergeSettings, Name, SystemSettings


class Prices(Section):
    """The prices are in any one currency."""

    million_prompt_tokens: NonNegativeFloat | None = None
    million_output_tokens: NonNegativeFloat | None = None
    device_hour: NonNegativeFloat | None = None


class Wishes(Section):
    """These change what `predict` writes."""

    top: Annotated[int, Field(ge=1, le=20)] | None = None
    min_precision: Annotated[float, Field(gt=0, le=1)] | None = None
    """Rows that are too unsure for it stay empty."""


class RunSettings(SystemSettings):
    task: Annotated[list[Name], Use.INPUT]
    profile: Annotated[str, Use.NOTHING]
    keep_out: Annotated[list[Name], Use.INPUT] = []
    """Further tasks whose test products are never trained on."""
    tasks: Annotated[dict[str, TaskSettings], Use.NOTHING]
    """Each task's own fields say what they affect."""
    merging: Annotated[MergeSettings, Use.NOTHING] = MergeSettings()
    study_scale: Annotated[PositiveFloat, Use.NOTHING] = 1.0
    shortlist: Annotated[list[str], Use.NOTHING] = []
    """The models of the study `shortlist`, unless --model names them."""
    needs_gpu: Annotated[bool, Use.NOTHING] = False
    """Whether a local model is too large to fall back to the CPU unless `device` says so."""
    prefer: Annotated[Literal["cost", "score"], Use.NOTHING] = "cost"
    """Whether `choose` picks the cheapest system that cannot be told from the best, or the best."""
    max_latency_ms: Annotated[PositiveFloat | None, Use.NOTHING] = None
    max_cost: Annotated[PositiveFloat | None, Use.NOTHING] = None
    """The most that `choose` may spend on servers, by `prices`."""
    prices: Annotated[Prices, Use.NOTHING] = Prices()
    wandb: Annotated[str | None, Use.NOTHING] = None

    def identity(self) -> dict[str, Any]:
        """Gives the settings that make this run what it is."""
        identity = self.values_for(RESULTS, self.conditions(self.tasks.values()))
        identity["tasks"] = {
            name: task.values_for(RESULTS, self.conditions([task])) for name, task in self.tasks.items()
        }
        for task in identity["tasks"].values():
            if task["data"] == "demo":  # It reads alike under all rules.
                del task["data_version"]
        return identity

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is made at run time, so another process makes it again."""
        return run_settings, (self.model_dump(),)

    def as_config(self) -> dict[str, Any]:
        """Gives the settings in the shape of a --config file."""
        config = self.model_dump(mode="json") | {"wandb": None}  # Repeating a run must not send it anywhere.
        config["methods"] = {self.method: {key: config.pop(key) for key in ("module", "learns")}}
        return config


class ForeignSettings(RunSettings):
    """Holds the settings of a stored run whose method is a user's own, so that reading it imports no code."""

    model_config = ConfigDict(extra="allow")


@cache
def settings_class(method: methods.Method) -> type[RunSettings]:
    parents = (RunSettings,) if method.settings is SystemSettings else (method.settings, RunSettings)
    return type("RunSettings", parents, {"needs_model": method.needs_model})


def run_settings(values: Mapping[str, Any]) -> RunSettings:
    """Keeps the values that the method has a field for."""
    method = methods.method_of(str(values["module"]))
    kind = settings_class(method)
    known = {key: value for key, value in values.items() if key in kind.model_fields}
    return validated(kind, {"learns": method.learns, **known})


def stored_settings(values: Mapping[str, Any]) -> RunSettings:
    return run_settings(values) if values.get("module") in methods.BUILT_IN else validated(ForeignSettings, values)
