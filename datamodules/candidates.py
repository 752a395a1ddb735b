"""A question's candidates: its target, and negatives with titles of their own."""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from datamodules.catalogue import Catalogue, title_key
from datamodules.errors import UserError

NEAREST = 2
"""Matched and hard negatives are drawn from this many times as many of the nearest items."""


class Candidates:
    def __init__(self, catalogue: Catalogue, pool: np.ndarray, negatives: str, file: Path) -> None:
        """Negatives come from the items `pool`. `file` lists the items."""
        self.catalogue, self.pool, self.negatives, self.file = catalogue, pool, negatives, file
        self._key = cache(lambda item: title_key(catalogue.titles[item]))

    def draw(self, target: int, owned: np.ndarray, count: int, random: np.random.Generator) -> list[int]:
        order = {"uniform": self._uniform, "popularity": self._by_popularity, "hard": self._by_title}[self.negatives]
        wanted = (count - 1) * (1 if self.negatives == "uniform" else NEAREST)
        found = list(islice(self._eligible(order(target, wanted, random), target, set(owned.tolist())), wanted))
        if len(found) < count - 1:
            raise UserError(
                f"{self.file} has too few items for {count} candidates: for item {self.catalogue.ids[target]}, only "
                f"{len(found)} others may be offered and have titles of their own. Lower `candidates`, or add items."
            )
        return random.permutation([target, *random.permutation(found)[: count - 1]]).tolist()

    def _eligible(self, order: Iterator[int], target: int, owned: set[int]) -> Iterator[int]:
        titles = {self._key(target)}
        for item in order:
            if item not in owned and self._key(item) not in titles:
                titles.add(self._key(item))
                yield item

    def _uniform(self, target: int, wanted: int, random: np.random.Generator) -> Iterator[int]:
        yield from random.choice(self.pool, 4 * wanted).tolist()
        yield from random.permutation(self.pool).tolist()

    def _nearest(self, distances: np.ndarray, wanted: int) -> Iterator[int]:
        """Sorting only the head usually suffices."""
        head = np.argpartition(distances, min(20 * wanted, len(distances) - 1))[: 20 * wanted]
        yield from self.pool[head[np.argsort(distances[head])]].tolist()
        yield from self.pool[np.argsort(distances)].tolist()

    def _by_popularity(self, target: int, wanted: int, random: np.random.Generator) -> Iterator[int]:
        gaps = np.abs(self._log_popularity[self.pool] - self._log_popularity[target])
        return self._nearest(gaps + 1e-9 * random.random(len(gaps)), wanted)

    @cached_property
    def _log_popularity(self) -> np.ndarray:
        return np.log1p(self.catalogue.popularity)

    def _by_title(self, target: int, wanted: int, random: np.random.Generator) -> Iterator[int]:
        likeness = (self.catalogue.tfidf[[target]] @ self._by_term).toarray()[0]
        return self._nearest(1e-9 * random.random(len(likeness)) - likeness, wanted)

    @cached_property
    def _by_term(self) -> object:
        return self.catalogue.tfidf[self.pool].T.tocsr()
