"""What a reader provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.settings import TaskSettings

Row = tuple[str, Fields, Any]
"""An id, its fields and its target."""


class Source(ABC):
    """Reads in two passes, so that only the chosen rows' text is ever kept."""

    demo_part = "text"
    split_seed = 0

    def __init__(self, settings: TaskSettings) -> None:
        self.settings = settings
        if settings.data == "official":
            self.path = self.download()
        elif settings.data == "demo":
            from datamodules.demo import demo_shop

            self.path = demo_shop(self.demo_part)
        else:
            self.path = Path(settings.data)
            if not self.path.exists():
                raise UserError(f"There is no folder {self.path}. Give --data a path, `official` or `demo`.")

    @property
    def folder(self) -> Path:
        """Where the task's files lie. One folder may hold several data sets, each under its name."""
        below = self.path / (self.settings.dataset or "")
        return below if below.is_dir() else self.path if self.path.is_dir() else self.path.parent

    def statistics(self) -> dict[str, float]:
        """The figures by which the task's paper describes its data."""
        return {}

    @abstractmethod
    def download(self) -> Path:
        """Fetch the official files."""

    @abstractmethod
    def index(self) -> pd.DataFrame:
        """A row per example with `id`, `group`, `split` and `item`, and whatever the task's floors count."""

    @abstractmethod
    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        """These rows of the index, in any order."""
