"""Every setting of a run."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat

from datamodules.settings import Section, TaskSettings
from lit_modules.settings import SystemSettings

Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
"""Safe as a part of a folder's name."""

OPERATIONAL_KEYS = {
    "wandb",
    "requests",
    "prices",
    "endpoints",
    "profile",
    "study_scale",
    "merging",
    "shortlist",
    "devices",
    "num_nodes",
    "strategy",
    "needs_gpu",
}
"""These change no sample, so they may differ when a run is resumed."""


class Prices(Section):
    """In any one currency."""

    million_prompt_tokens: NonNegativeFloat | None = None
    million_output_tokens: NonNegativeFloat | None = None
    device_hour: NonNegativeFloat | None = None


class RunSettings(SystemSettings):
    method: Name
    task: list[Name]
    profile: str
    keep_out: list[Name] = []
    """Further tasks whose test products are never trained on."""
    tasks: dict[str, TaskSettings]
    study_scale: PositiveFloat = 1.0
    shortlist: list[str] = []
    """The models of the study `shortlist`, unless --model names them."""
    needs_gpu: bool = False
    """Whether a local model is too large to fall back to the CPU unless `device` says so."""
    prices: Prices = Prices()
    wandb: str | None = None

    def identity(self) -> dict[str, Any]:
        """The settings that make this run what it is."""
        identity = self.hashed(exclude=OPERATIONAL_KEYS)
        for task in identity["tasks"].values():
            del task["max_left_out"]
            # The demo shop reads alike under all rules, so its runs keep their names.
            if task["data_version"] == 1 or task["data"] == "demo":
                del task["data_version"]
        if self.api:
            identity["api"] = self.endpoint.model_dump(include={"url", "params"})
        return identity

    def as_config(self) -> dict[str, Any]:
        """In the shape of a --config file."""
        config = self.model_dump(mode="json") | {"wandb": None}  # Repeating a run must not send it anywhere.
        config["methods"] = {self.method: {key: config.pop(key) for key in ("module", "learns")}}
        return config
