"""What bundles and purchase histories share: some items are given, and one more is to be found among candidates."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.candidates import Candidates
from datamodules.catalogue import Catalogue
from datamodules.examples import Fields
from datamodules.hashing import stable_hash
from datamodules.sources.base import Row, Source

MAX_TRAINING_CANDIDATES = 20
DRAWN_BESIDE_ALL = 10
"""Where a test ranks the whole catalogue, the other splits have so many candidates."""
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

    def more_fields(self, basket: str, context: np.ndarray) -> Fields:
        """Gives what a question knows about its given items besides their titles and their sequence."""
        return {}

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
            count = self._candidate_count(row.split)
            candidates = drawer(row.split == "train").draw(row.target, owned, count, random) if count else []
            fields = item_fields(catalogue, context.tolist(), candidates) | self.more_fields(row.basket, context)
            yield row.id, fields, catalogue.ids[row.target]

    def _candidate_count(self, split: str) -> int:
        """A question about the whole catalogue lists no candidates."""
        count = self.settings.candidates
        if split == self.settings.test_on:
            return 0 if count == "all" else count
        return DRAWN_BESIDE_ALL if count == "all" else min(count, MAX_TRAINING_CANDIDATES)
