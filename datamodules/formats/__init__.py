"""Answer formats. No other code needs to know what kind of answer a task has."""

from datamodules.formats.base import Format
from datamodules.formats.items import Choice, ItemFormat, Ranking
from datamodules.formats.label import Label
from datamodules.formats.tags import Tags
from datamodules.formats.text import Text
from datamodules.settings import TaskSettings

FORMATS: dict[str, type[Format]] = {"label": Label, "tags": Tags, "text": Text, "choice": Choice, "ranking": Ranking}


def make_format(settings: TaskSettings) -> Format:
    made = FORMATS[settings.format.kind](settings.format.labels)
    if isinstance(made, ItemFormat) and settings.data_version == 1:
        made.tie_fields = ("context_ids", "candidate_ids")
    return made
