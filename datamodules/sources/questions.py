"""What bundles and purchase histories share: some items are given, and one more is to be found among candidates."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.candidates import Candidates
from datamodules.catalogue import Catalogue
from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.hashing import stable_hash
from datamodules.sources.base import Row, Source

MAX_TRAINING_CANDIDATES = 20
WHOLE = "bundles"
"""The split whose rows are whole training baskets, with no question."""


def item_fields(catalogue: Catalogue, context: list[int], candidates: list[int]) -> Fields:
    return {
        "context": [catalogue.titles[item] for item in context],
        "candidates": [catalogue.titles[item] for item in candidates],
        "context_ids": [catalogue.ids[item] for item in context],
        "candidate_ids": [catalogue.ids[item] for item in candidates],
    }


class Questions(Source):
    """Its index also has `basket`, a name that `given` understands, and `target`, an item's number."""

    catalogue: Catalogue
    items_file: Path

    @abstractmethod
    def given(self, basket: str, split: str, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The items that a question shows, and all that may not be its negatives."""

    def occasion(self, basket: str, target: int) -> str:
        """Names the purchase or the bundle that a question asks about, however the data is split."""
        return f"{basket}/{self.catalogue.ids[target]}"

    def training_occasions(self, questions: pd.DataFrame) -> list[str]:
        """Names what a system has seen once it has learnt from these training questions and the baskets."""
        return list(map(self.occasion, questions["basket"], questions["target"]))

    def validation_in_baskets(self) -> bool:
        """Tells whether a training basket may hold the target of a validation question."""
        return True

    def pool(self, training: bool) -> np.ndarray:
        """The items that may be negatives."""
        return np.arange(len(self.catalogue.ids))

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        settings = self.settings
        catalogue = self.catalogue
        drawer = cache(lambda training: Candidates(catalogue, self.pool(training), settings, self.items_file, training))
        for row in rows.itertuples():
            random = np.random.default_rng(stable_hash(getattr(row, "id_key", row.id), self.split_seed))
            context, owned = self.given(row.basket, row.split, random)
            if row.split == WHOLE:
                yield row.id, item_fields(catalogue, owned.tolist(), []), None
                continue
            training = row.split == "train"
            if settings.candidates == "all":
                raise UserError("This task draws its candidates. Set candidates to a number.")
            count = settings.candidates
            if row.split != settings.test_on:
                count = min(count, MAX_TRAINING_CANDIDATES)
            candidates = drawer(training).draw(row.target, owned, count, random)
            yield row.id, item_fields(catalogue, context.tolist(), candidates), catalogue.ids[row.target]
