"""Which rows of a source's index are trained on, validated on and tested on."""

import numpy as np
import pandas as pd

from datamodules.hashing import stable_hash
from datamodules.settings import Size

SPLITS = ("train", "validation", "test")
VALIDATION_SHARE = 0.1
MAX_VALIDATION_GROUPS = 500


def shuffled(rows: pd.DataFrame, seed: int, by: str = "id") -> pd.DataFrame:
    """Gives an order that ignores the order of the file, so that every subset lies within each larger one.

    A shop's ids and group names are arbitrary, so its tables have a key from the content to stand in for each.
    """
    column = f"{by}_key" if f"{by}_key" in rows else by
    return rows.iloc[np.argsort([stable_hash(key, seed) for key in rows[column].tolist()], kind="stable")]


def whole_groups(rows: pd.DataFrame, size: Size, seed: int) -> pd.DataFrame:
    """Gives a sample of at least `size` rows in which no group is thinned."""
    rows = shuffled(rows, seed, by="group")
    return rows if size == "all" else rows[rows["group"].isin(rows["group"].iloc[:size])]


def by_time(times: np.ndarray, weights: np.ndarray, test_share: float) -> np.ndarray:
    """Gives each time's split: the latest are tested, and those before validated. Equal times stay together."""
    places = np.unique(times, return_inverse=True)[1]
    before = np.cumsum(np.bincount(places, weights)) / weights.sum()
    test_start = max(1, int(np.searchsorted(before, 1 - test_share + 1e-9)))
    validation_start = int(np.searchsorted(before, 1 - test_share - VALIDATION_SHARE + 1e-9))
    validation_start = max(1, min(validation_start, test_start - 1))
    return np.array(SPLITS)[(places >= validation_start).astype(int) + (places >= test_start)]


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
    """Gives every usable row of each split. No group and no `content` lies in both test and another."""
    train, validation, test = (index[index["split"] == split] for split in SPLITS)
    for column in {"group", "content"} & set(index):
        train = without(train, column, test[column])
        validation = without(validation, column, test[column])
    if validation.empty:
        groups = shuffled(train.drop_duplicates("group"), split_seed, by="group")["group"]
        count = min(max(1, round(VALIDATION_SHARE * len(groups))), MAX_VALIDATION_GROUPS, len(groups) - 1)
        validation = train[train["group"].isin(groups.iloc[: max(count, 0)])]
    others = {split: index[index["split"] == split] for split in set(index["split"].unique()) - set(SPLITS)}
    return {"train": without(train, "group", validation["group"]), "validation": validation, "test": test, **others}
