"""A question's candidates: its target, and negatives with titles of their own."""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from datamodules.catalogue import Catalogue, title_key
from datamodules.errors import UserError
from datamodules.settings import TaskSettings

NEAREST = 2
"""Hard negatives are drawn from this many times as many of the nearest items."""


class Candidates:
    def __init__(
        self, catalogue: Catalogue, pool: np.ndarray, settings: TaskSettings, file: Path, training: bool
    ) -> None:
        """Negatives come from the items `pool`. `file` lists the items."""
        self.catalogue = catalogue
        self.pool = pool
        self.file = file
        self.training = training
        self._key = cache(lambda item: title_key(catalogue.titles[item]))
        matched = (self._by_rank, 1) if settings.data_version > 1 else (self._by_count, NEAREST)
        orders = {"uniform": (self._uniform, 1), "popularity": matched, "hard": (self._by_title, NEAREST)}
        # Against the whole catalogue, every item is a negative, whatever its popularity.
        self._order, self._surplus = orders["uniform" if settings.candidates == "all" else settings.negatives]

    def draw(self, target: int, owned: np.ndarray, count: int, random: np.random.Generator) -> list[int]:
        wanted = (count - 1) * self._surplus
        found = list(islice(self._eligible(self._order(target, wanted, random), target, set(owned.tolist())), wanted))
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

    @cached_property
    def _ranked(self) -> tuple[np.ndarray, np.ndarray]:
        """The pool and its training counts, in rising order."""
        pool = self.pool[np.argsort(self.catalogue.popularity[self.pool], kind="stable")]
        return pool, self.catalogue.popularity[pool]

    def _by_rank(self, target: int, wanted: int, random: np.random.Generator) -> Iterator[int]:
        """Takes neighbours in popularity. The target stands anywhere among them, or it would be their median."""
        pool, counts = self._ranked
        # A test target's count does not include its own basket, so a training target's must not.
        count = max(0, self.catalogue.popularity[target] - self.training)
        rank = random.uniform(counts.searchsorted(count), counts.searchsorted(count, "right"))
        centre = int(rank + random.uniform(-wanted / 2, wanted / 2))
        for start in range(0, 2 * (len(pool) + wanted), 4 * wanted):
            steps = np.arange(start, start + 4 * wanted)
            places = centre + np.where(steps % 2, -(steps + 1) // 2, steps // 2)
            nearest = counts[places[(places >= 0) & (places < len(pool))]]
            # Any item of the same count serves for a place.
            yield from pool[
                random.integers(counts.searchsorted(nearest), counts.searchsorted(nearest, "right"))
            ].tolist()
        yield from random.permutation(pool).tolist()

    def _by_count(self, target: int, wanted: int, random: np.random.Generator) -> Iterator[int]:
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
