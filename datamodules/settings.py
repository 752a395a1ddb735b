"""The settings that belong to one task."""

from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from datamodules.section import Section, Use

MAX_LABELS = 20_000
ESCI_GAINS = {"Exact": 1, "Substitute": 0.1, "Complement": 0.01, "Irrelevant": 0}
QUERY_METRICS = {"ndcg@10", "spearman", "mrr"}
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
    list_labels: Annotated[bool, Use.WRITING] = False
    """Whether the instruction ends with the labels, where they are few."""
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
    kind: Literal["label", "tags", "text", "choice", "ranking", "labels", "grade", "attributes"]
    labels: list[str] = []
    """The labels, the entity types of a tagging task, the names of grades, or the attributes."""
    grades: list[NonNegativeFloat] = []
    """What each label of a graded task is worth."""
    positive: str | None = None
    """Of two labels, the one whose F1 counts. Its threshold is chosen on validation."""
    by_category: dict[str, list[str]] = {}
    """The attributes that a category's products may have."""

    @model_validator(mode="after")
    def _fits_the_labels(self) -> Self:
        if self.positive and (self.kind != "label" or len(self.labels) != 2 or self.positive not in self.labels):
            raise ValueError("`positive` must be one of exactly two `labels`")
        if self.kind == "labels" and any(";" in label for label in self.labels):
            raise ValueError("a semicolon parts a row's labels, so no label may hold one")
        if self.grades and len(self.grades) != len(self.labels):
            raise ValueError("`grades` must have a number for each of `labels`. To change them, set `gains`")
        return self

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
    validation_size: Annotated[NonNegativeInt, Use.INPUT | Use.TRAINING | Use.THRESHOLD] = 200
    limit: Annotated[Size, Use.SAMPLES] = "all"
    shots: Annotated[NonNegativeInt, Use.INPUT] = 0
    shots_by: Annotated[Literal["seeded", "nearest"], Use.SAMPLES | Use.SHOTS] = "seeded"
    """Whether all questions get one seeded draw of worked examples, or each gets those most like it."""
    gains: Annotated[dict[str, NonNegativeFloat], Use.INPUT] = {}
    """What each label is worth in a ranking."""
    text_tokens: Annotated[PositiveInt | None, SHOWN | Use.MODEL] = None
    """The most tokens of product text in one example."""
    field_tokens: Annotated[PositiveInt | None, SHOWN | Use.MODEL] = None
    """The most tokens of any one title or other field that may be cut."""
    max_new_tokens: Annotated[PositiveInt, SHOWN | Use.WRITING] = 8
    no_repeat: Annotated[Annotated[int, Field(ge=2)] | None, Use.SAMPLES | Use.WRITING] = None
    """In free text, a local model may not repeat a run of so many tokens. It may still copy from its prompt."""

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
    queries: Annotated[str | None, Use.INPUT | Use.TABLE] = None
    """The table of queries."""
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
        asked = self.format.kind == "label" and not QUERY_METRICS.isdisjoint(self.metrics) and self.data_version > 1
        return asked or self.format.kind == "grade"

    @property
    def label_gains(self) -> dict[str, float]:
        """The gain of each label of a label task, or nothing unless all have one."""
        gains = {label.casefold(): gain for label, gain in (self.gains or ESCI_GAINS).items()}
        found = {label: gains[label.casefold()] for label in self.format.labels if label.casefold() in gains}
        is_whole = len(found) == len(self.format.labels) and (self.gains or len(found) == len(gains))
        return found if self.format.kind == "label" and is_whole else {}

    @property
    def shows_nearest(self) -> bool:
        return bool(self.shots) and self.shots_by == "nearest" and not self.has_items

    @property
    def is_open(self) -> bool:
        """Whether the data must still tell its labels, its grades or its fields."""
        unknown = {"grade": not self.format.grades, "text": False}.get(self.format.kind, not self.format.labels)
        return (unknown and not self.has_items) or any(name.endswith("_*") for name in self.prompt.fields)

    @field_validator("options", mode="before")
    @classmethod
    def _null_clears(cls, options: Any) -> Any:
        """Maps merge, so only a null can clear those of a profile."""
        return {} if options is None else options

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
