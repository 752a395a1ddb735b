"""Which reader a task's data needs."""

import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from datamodules.errors import UserError
from datamodules.settings import TaskSettings
from datamodules.sources.base import Source
from datamodules.sources.table import Layout, TableSource


def named_class(name: str) -> Any:
    """Looks in the working directory too, after everything that is installed."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import '{name}': {error}. Write it as package.module:Class.") from error


def table_layout(settings: TaskSettings) -> Layout:
    return named_class(named_class(settings.source).as_table)(settings)


def open_source(settings: TaskSettings) -> Source:
    kind, path = named_class(settings.source), Path(settings.data)
    if kind is TableSource or not (path.is_absolute() and path.is_file() and kind.reads_as_table(path)):
        return kind(settings)
    reader = named_class(kind.as_table)(settings)
    return reader if isinstance(reader, Source) else TableSource(settings, reader)
