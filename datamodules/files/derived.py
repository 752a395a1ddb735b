"""Tables that take long to derive from data files, kept in the cache."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.files.cache import cached
from datamodules.hashing import digest_files


def derived_file(files: Sequence[Path], settings: Any, write: Callable[[Path], object]) -> Path:
    """Written again when a file, the settings or the readers' code change."""
    states = [
        (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns, stat.st_mtime_ns) for stat in map(Path.stat, files)
    ]
    return cached("derived", [states, settings, digest_files(Path(__file__).parents[1].rglob("*.py"))], write)


def derived_table(files: Sequence[Path], settings: Any, derive: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    return pd.read_parquet(derived_file(files, settings, lambda path: derive().to_parquet(path)))
