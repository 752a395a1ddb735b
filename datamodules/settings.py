"""The settings that belong to one task."""

from string import Formatter
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_serializer

MOST_LABELS = 20_000
Size = PositiveInt | Literal["all"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )
    hashed_when_set: ClassVar[tuple[str, ...]] = ()
    """Keys that a hash leaves out at their default, so that stored runs and checkpoints keep their names."""

    def hashed(self, **options: Any) -> dict[str, Any]:
        return self.model_dump(mode="json", context="hash", **options)

    @model_serializer(mode="wrap")
    def _serialised(self, serialise: Any, info: Any) -> Any:
        values, fields = serialise(self), type(self).model_fields
        for key in self.hashed_when_set if info.context == "hash" else ():
            if getattr(self, key) == fields[key].default:
                values.pop(key, None)
        return values


class PromptSettings(Section):
    instruction: str
    input: Annotated[list[str], Field(min_length=1)]
    """Template lines. A line whose fields are empty is dropped; a list field repeats its line."""
    keep: list[str] = []
    """Fields that are never cut."""
    cue: str = "Answer:"
    """What precedes the answer for a model without a chat template."""
    item: str = "{title}{token}"
    """How one of a bundle's seeds or a user's purchases is shown."""
    candidate: str = "{title}{token}"
    hashed_when_set = ("item", "candidate")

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
        if len({label.strip().casefold() for label in labels} - {""}) < len(labels) or len(labels) > MOST_LABELS:
            raise ValueError(f"labels must differ in more than letter case, not be empty, and be {MOST_LABELS} at most")
        return labels


class TaskSettings(Section):
    source: str = "datamodules.sources.table:TableSource"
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
    field_tokens: PositiveInt | None = None
    """The most tokens of any one title or other field that may be cut."""
    max_new_tokens: PositiveInt = 8

    dataset: str | None = None
    """Which of the publisher's data sets is meant."""
    photos: str | None = None
    candidates: Annotated[int, Field(ge=2, le=10_000)] = 10
    negatives: Literal["uniform", "popularity", "hard"] = "uniform"
    split: Literal["published", "random", "cold", "time"] = "published"
    seed_items: PositiveInt = 5
    history: PositiveInt | None = None
    """How many of the latest purchases a prompt shows."""
    test_on: Literal["test", "validation"] = "test"

    columns: dict[str, str] = {}
    """For a table: the header of each column that has another name than ours."""
    catalogue: str | None = None
    """For a table of orders: the table of products."""
    date_format: str | None = None
    encoding: str | None = None
    """For a table that is not in Unicode."""
    max_left_out: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of a table's rows that may be left out before the run stops."""
    data_version: Literal[1, 2] = 2
    """The rules by which data is read and split. Runs and checkpoints that were stored under 1 keep it."""
    hashed_when_set = (
        *("field_tokens", "dataset", "photos", "candidates", "negatives", "split", "seed_items", "history"),
        *("test_on", "columns", "catalogue", "date_format", "encoding"),
    )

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
