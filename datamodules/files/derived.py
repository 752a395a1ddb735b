"""Tables that take long to derive from data files, kept in the cache."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.files.cache import cached
from datamodules.hashing import digest_files


def derived_table(files: Sequence[Path], settings: Any, derive: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """Derived again when a file, the settings or the readers' code change."""
    states = [
        (file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns, file.st_mtime_ns) for file in map(Path.stat, files)
    ]
    code = digest_files(Path(__file__).parents[1].rglob("*.py"))
    return pd.read_parquet(cached("indexes", [states, settings, code], lambda path: derive().to_parquet(path)))
