"""Answer formats. No other code needs to know what kind of answer a task has."""

from typing import Any

from datamodules.formats.attributes import Attributes
from datamodules.formats.base import Format
from datamodules.formats.grade import Grade
from datamodules.formats.items import Choice, ItemFormat, Ranking
from datamodules.formats.label import Label, Labels
from datamodules.formats.tags import Tags
from datamodules.formats.text import Text
from datamodules.settings import TaskSettings

FORMATS: dict[str, type[Format]] = {
    "label": Label,
    "tags": Tags,
    "text": Text,
    "choice": Choice,
    "ranking": Ranking,
    "labels": Labels,
    "grade": Grade,
    "attributes": Attributes,
}


def make_format(settings: TaskSettings) -> Format:
    asked = settings.format
    options: dict[str, Any] = {
        "label": {"positive": asked.positive, "score_paths": settings.data_version == 1},
        "grade": {"grades": asked.grades},
        "attributes": {"by_category": asked.by_category, "fields": settings.prompt.fields},
    }
    made = FORMATS[asked.kind](asked.labels, **options.get(asked.kind, {}))
    if isinstance(made, ItemFormat) and settings.data_version == 1:
        made.tie_fields = ("context_ids", "candidate_ids")
    return made
