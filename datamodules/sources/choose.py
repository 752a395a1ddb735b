"""Which reader a task's data needs."""

from pathlib import Path
from typing import Any

from datamodules.classes import named_class
from datamodules.errors import UserError
from datamodules.settings import TaskSettings
from datamodules.sources import version1
from datamodules.sources.base import Source
from datamodules.sources.layout import Layout
from datamodules.sources.order_lines import order_tables
from datamodules.sources.table import TableSource


def table_layout(settings: TaskSettings) -> Layout:
    return named_class(named_class(settings.source).as_table)(settings)


def _table_reader(settings: TaskSettings) -> Any:
    """Gives the class of a `Layout` or a `Source`, or None if the data is not a plain table."""
    kind = named_class(settings.source, Source)
    path = Path(settings.data)
    if issubclass(kind, TableSource) or (path.is_absolute() and path.is_file() and kind.reads_as_table(path)):
        return named_class(kind.as_table)
    return None


def is_table(settings: TaskSettings) -> bool:
    return _table_reader(settings) is not None


def open_settings(settings: TaskSettings) -> dict[str, Any]:
    """Gives the labels, grades or fields that the task leaves to its data."""
    if is_table(settings):
        return table_layout(settings).found_in(TableSource.table_path(settings))
    return named_class(settings.source).open_settings(settings)


def default_split(settings: TaskSettings) -> str:
    """Orders with times are split by time, unless a column splits the bundles."""
    reader = _table_reader(settings)
    if not (reader and issubclass(reader, Source) and "time" in reader.split_kinds) or settings.data_version == 1:
        return "published"
    if settings.format.kind == "ranking":
        return "time"
    headers = order_tables(settings, ["order"])[0].columns()
    return "time" if "time" in headers and "split" not in headers else "published"


def open_source(settings: TaskSettings) -> Source:
    reader = _table_reader(settings)
    arguments = [settings]
    if reader and issubclass(reader, Layout):
        arguments.append(reader(settings))
        reader = TableSource
    kind = reader or named_class(settings.source)
    if settings.data_version == 1:
        return version1.READERS.get(kind, kind)(*arguments)
    if settings.split not in kind.split_kinds:
        raise UserError(
            f"The data in {settings.data} cannot be split as split={settings.split} asks. "
            f"Choose from: {', '.join(kind.split_kinds)}."
        )
    return kind(*arguments)
