"""Answer formats. No other code needs to know what kind of answer a task has."""

from datamodules.formats.base import Format
from datamodules.formats.items import Choice, Ranking
from datamodules.formats.label import Label
from datamodules.formats.tags import Tags
from datamodules.formats.text import Text
from datamodules.settings import FormatSettings

FORMATS: dict[str, type[Format]] = {"label": Label, "tags": Tags, "text": Text, "choice": Choice, "ranking": Ranking}


def make_format(settings: FormatSettings) -> Format:
    return FORMATS[settings.kind](settings.labels)
