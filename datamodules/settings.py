"""The settings that belong to one task."""

from string import Formatter
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

Size = PositiveInt | Literal["all"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )


class PromptSettings(Section):
    instruction: str
    input: Annotated[list[str], Field(min_length=1)]
    """Template lines. A line whose fields are empty is dropped; a list field repeats its line."""
    keep: list[str] = []
    """Fields that are never cut."""
    cue: str = "Answer:"
    """What precedes the answer for a model without a chat template."""

    @field_validator("input")
    @classmethod
    def _braces_are_paired(cls, lines: list[str]) -> list[str]:
        for line in lines:
            list(Formatter().parse(line))
        return lines


class FormatSettings(Section):
    kind: Literal["label", "tags", "text"]
    labels: list[str] = []
    """The labels, or the entity types of a tagging task."""


class TaskSettings(Section):
    source: str
    """The reader, as `module:Class`."""
    format: FormatSettings
    prompt: PromptSettings
    metrics: Annotated[list[str], Field(min_length=1)]
    """Built-in metrics. The first is the headline."""
    extra_metrics: list[str] = []
    """Names or local paths for `evaluate.load`."""
    floors: list[str] = []
    data: str = "demo"
    locale: str = "us"
    train_size: Size = "all"
    prefer_support: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Training rows with at least this `support`, where the source gives one, are drawn first."""
    validation_size: NonNegativeInt = 200
    limit: Size = "all"
    shots: NonNegativeInt = 0
    text_tokens: PositiveInt | None = None
    """The most tokens of product text in one example."""
    max_new_tokens: PositiveInt = 8

    @field_validator("locale")
    @classmethod
    def _lower_case(cls, locale: str) -> str:
        return locale.strip().lower()
