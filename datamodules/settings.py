"""The settings that belong to one task."""

from string import Formatter
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from datamodules.section import Section, Use

MAX_LABELS = 20_000
ITEM_KINDS = ("choice", "ranking")
Size = PositiveInt | Literal["all"]
SHOWN = Use.WEIGHTS | Use.STORED
"""It shapes what a model is shown, in training and in evaluation."""
ASKED = Use.INPUT | Use.ITEMS | Use.QUESTION


class PromptSettings(Section):
    instruction: Annotated[str, Use.WRITING]
    input: Annotated[list[str], Field(min_length=1)]
    """Template lines. A line whose fields are empty is dropped; a list field repeats its line."""
    keep: Annotated[list[str], Use.MODEL] = []
    """Fields that are never cut."""
    cue: Annotated[str, Use.WRITING] = "Answer:"
    """What precedes the answer for a model without a chat template."""
    item: Annotated[str, Use.ITEMS] = "{title}{token}"
    """How one of a bundle's seeds or a user's purchases is shown."""
    candidate: Annotated[str, Use.ITEMS] = "{title}{token}"

    @property
    def fields(self) -> list[str]:
        """The fields that the input's lines name."""
        lines = [sorted(name for _, name, _, _ in Formatter().parse(line) if name is not None) for line in self.input]
        return list(dict.fromkeys(name for names in lines for name in names))

    @field_validator("input", "item", "candidate")
    @classmethod
    def _braces_are_paired(cls, lines: str | list[str]) -> str | list[str]:
        for line in [lines] if isinstance(lines, str) else lines:
            list(Formatter().parse(line))
        return lines


class FormatSettings(Section):
    kind: Literal["label", "tags", "text", "choice", "ranking"]
    labels: list[str] = []
    """The labels, or the entity types of a tagging task."""

    @field_validator("labels")
    @classmethod
    def _are_distinct(cls, labels: list[str]) -> list[str]:
        if len({label.strip().casefold() for label in labels} - {""}) < len(labels) or len(labels) > MAX_LABELS:
            raise ValueError(f"labels must differ in more than letter case, not be empty, and be {MAX_LABELS} at most")
        return labels


class TaskSettings(Section):
    source: Annotated[str, Use.INPUT] = "datamodules.sources.table:TableSource"
    """The reader, as `module:Class`."""
    format: Annotated[FormatSettings, SHOWN | Use.FIXED]
    prompt: Annotated[PromptSettings, SHOWN | Use.FIXED]
    metrics: Annotated[list[str], Field(min_length=1), Use.SAMPLES]
    """Names of built-in metrics, or classes as `module:Class`. The first is the headline."""
    extra_metrics: Annotated[list[str], Use.SAMPLES] = []
    """Names or local paths for `evaluate.load`."""
    floors: Annotated[list[str], Use.SAMPLES] = []
    options: Annotated[dict[str, dict[str, Any]], Use.SAMPLES] = {}
    """By the name of a metric's or a floor's class, its settings."""
    data: Annotated[str, Use.INPUT] = "demo"
    locale: Annotated[str, Use.INPUT] = "us"
    train_size: Annotated[Size, Use.INPUT | Use.TRAINING] = "all"
    prefer_support: Annotated[float, Field(ge=0, le=1), Use.INPUT | Use.TRAINING] = 0.0
    """Training rows with at least this `support`, where the source gives one, are drawn first."""
    validation_size: Annotated[NonNegativeInt, Use.INPUT | Use.TRAINING] = 200
    limit: Annotated[Size, Use.SAMPLES] = "all"
    shots: Annotated[NonNegativeInt, Use.INPUT] = 0
    text_tokens: Annotated[PositiveInt | None, SHOWN | Use.MODEL] = None
    """The most tokens of product text in one example."""
    field_tokens: Annotated[PositiveInt | None, SHOWN | Use.MODEL] = None
    """The most tokens of any one title or other field that may be cut."""
    max_new_tokens: Annotated[PositiveInt, SHOWN | Use.WRITING] = 8

    dataset: Annotated[str | None, Use.INPUT] = None
    """Which of the publisher's data sets is meant."""
    photos: Annotated[str | None, Use.INPUT | Use.ITEMS] = None
    candidates: Annotated[Annotated[int, Field(ge=2, le=10_000)] | Literal["all"], ASKED] = 10
    negatives: Annotated[Literal["uniform", "popularity", "hard"], ASKED] = "uniform"
    split: Annotated[Literal["published", "random", "cold", "time"], Use.INPUT | Use.QUESTION | Use.FIXED] = "published"
    seed_items: Annotated[PositiveInt, ASKED] = 5
    history: Annotated[PositiveInt | None, SHOWN | Use.ITEMS] = None
    """How many of the latest purchases a prompt shows."""
    test_on: Annotated[Literal["test", "validation"], Use.SAMPLES | Use.QUESTION] = "test"

    columns: Annotated[dict[str, str], Use.INPUT | Use.TABLE] = {}
    """The header of each column that has another name than ours."""
    catalogue: Annotated[str | None, Use.INPUT | Use.TABLE] = None
    """The table of products."""
    date_format: Annotated[str | None, Use.INPUT | Use.TABLE] = None
    encoding: Annotated[str | None, Use.INPUT | Use.TABLE] = None
    max_left_out: Annotated[float, Field(ge=0, le=1), Use.NOTHING] = 0.5
    """The share of a table's rows that may be left out before the run stops."""
    data_version: Annotated[Literal[1, 2], Use.INPUT] = 2
    """The rules by which data is read and split. Runs and checkpoints that were stored under 1 keep it."""

    @property
    def has_items(self) -> bool:
        return self.format.kind in ITEM_KINDS

    @property
    def ranks_queries(self) -> bool:
        """Whether a metric puts each query's products in order, so that a sample must hold whole queries."""
        return self.format.kind == "label" and "ndcg@10" in self.metrics and self.data_version > 1

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("it must name an encoding, such as cp1252 or shift_jis") from None
        return name

    @field_validator("locale")
    @classmethod
    def _lower_case(cls, locale: str) -> str:
        return locale.strip().lower()
