"""What a reader provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules import splits
from datamodules.account import Account
from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.settings import TaskSettings

Row = tuple[str, Fields, Any]
"""An id, its fields and its target."""


class Source(ABC):
    """Reads in two passes, so that only the chosen rows' text is ever kept."""

    demo_part = "text"
    split_seed = 0
    as_table = "datamodules.sources.layout:Layout"
    """What reads this task from one plain table: a `Layout`, or another `Source`."""
    from_table = False
    """Whether it reads a shop's own table, whose ids are arbitrary and must decide nothing."""
    split_kinds: tuple[str, ...] = ("published",)
    """The values of the setting `split` that it can act on."""

    def __init__(self, settings: TaskSettings) -> None:
        self.settings = settings
        self.counts: dict[str, int] = {}
        """What else was found or missing, to be reported."""
        self.account = Account()
        if settings.data == "official":
            self.path = self.download()
        elif settings.data == "demo":
            from datamodules.demo import demo_shop

            self.path = demo_shop(self.demo_part)
        else:
            self.path = Path(settings.data)
            if not self.path.exists():
                raise UserError(f"There is no folder or file {self.path}. Give --data a path, `official` or `demo`.")

    @property
    def folder(self) -> Path:
        """Where the task's files lie. One folder may hold several data sets, each under its name."""
        below = self.path / (self.settings.dataset or "")
        return below if below.is_dir() else self.path if self.path.is_dir() else self.path.parent

    @classmethod
    def reads_as_table(cls, file: Path) -> bool:
        """A source of the user's own reads its files itself."""
        return cls.as_table != Source.as_table

    @classmethod
    def open_settings(cls, settings: TaskSettings) -> dict[str, Any]:
        """Gives the labels of a task that lists none."""
        raise UserError("This task lists no format.labels. List them, or give it a table with --data FILE.")

    def pools(self, index: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Gives the usable rows of each split."""
        pools = splits.pools(index, self.split_seed)
        if "content" in index and self.settings.data_version > 1:
            pools["train"] = splits.without(pools["train"], "content", pools["validation"]["content"])
        return pools

    def slow_files(self) -> list[Path]:
        """Files so large that the rows chosen from them are worth caching."""
        return []

    def statistics(self, tested: Sequence[str]) -> list[dict[str, Any]]:
        """Rows of the figures by which the task's paper describes its data. `tested` has the test sample's groups."""
        return []

    @abstractmethod
    def download(self) -> Path:
        """Fetch the official files."""

    @abstractmethod
    def index(self) -> pd.DataFrame:
        """A row per example with `id`, `group`, `split` and `item`, and whatever the task's floors count."""

    @abstractmethod
    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        """These rows of the index, in any order."""
