"""Which rows of a source's index are trained on, validated on and tested on."""

import numpy as np
import pandas as pd

from datamodules.hashing import draw
from datamodules.settings import Size

SPLITS = ("train", "validation", "test")
VALIDATION_SHARE = 0.1
MOST_VALIDATION_GROUPS = 500


def shuffled(rows: pd.DataFrame, seed: int, by: str = "id") -> pd.DataFrame:
    """An order that ignores the order of the file, so that every subset lies within each larger one."""
    return rows.iloc[np.argsort([draw(key, seed) for key in rows[by].tolist()], kind="stable")]


def sample(rows: pd.DataFrame, size: Size, seed: int, prefer_support: float = 0) -> pd.DataFrame:
    rows = shuffled(rows, seed)
    if "support" in rows:
        rows = rows.iloc[np.argsort(rows["support"].to_numpy() < prefer_support, kind="stable")]
    return rows.iloc[: None if size == "all" else size]


def varied(rows: pd.DataFrame, size: int, seed: int) -> pd.DataFrame:
    """A sample that shows each label once before it shows any twice."""
    rows = shuffled(rows, seed)
    if "label" in rows:
        rows = rows.iloc[np.argsort(rows.groupby("label").cumcount().to_numpy(), kind="stable")]
    return rows.iloc[:size]


def without(rows: pd.DataFrame, column: str, values: pd.Series) -> pd.DataFrame:
    # A set, since pandas' isin boxes each Arrow string of `values` one at a time.
    unwanted = set(values.dropna().tolist())
    return rows[np.array([value not in unwanted for value in rows[column].tolist()], dtype=bool)]


def pools(index: pd.DataFrame, split_seed: int) -> dict[str, pd.DataFrame]:
    """Every usable row of each split. No group lies in two of them."""
    train, validation, test = (index[index["split"] == split] for split in SPLITS)
    train, validation = without(train, "group", test["group"]), without(validation, "group", test["group"])
    if "content" in index:
        train, validation = without(train, "content", test["content"]), without(validation, "content", test["content"])
    if validation.empty:
        groups = shuffled(train[["group"]].drop_duplicates(), split_seed, by="group")["group"]
        count = min(max(1, round(VALIDATION_SHARE * len(groups))), MOST_VALIDATION_GROUPS, len(groups) - 1)
        validation = train[train["group"].isin(groups.iloc[: max(count, 0)])]
    others = {split: index[index["split"] == split] for split in set(index["split"].unique()) - set(SPLITS)}
    return {"train": without(train, "group", validation["group"]), "validation": validation, "test": test, **others}
