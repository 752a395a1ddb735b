"""Floors that give each candidate a score."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from datamodules.examples import Example
from datamodules.hashing import draw
from datamodules.task import Task
from lit_modules.baselines.floors import Floor
from lit_modules.system import Answer


class ItemFloor(Floor):
    formats = ("choice", "ranking")

    @cached_property
    def by_item(self) -> csr_array:
        """The baskets of each item. A user's history holds the validation target, which must then go."""
        tested = self.task.validation_targets() if self.task.settings.test_on == "validation" else []
        return self.task.catalogue.baskets_without(tested).T.tocsr()

    def scores(self, example: Example, context: list[int], candidates: list[int]) -> np.ndarray:
        raise NotImplementedError

    def judged(self, task: Task, example: Example) -> Answer:
        rows = (task.catalogue.rows(example.fields[key]) for key in ("context_ids", "candidate_ids"))
        return Answer.scored(task, example, self.scores(example, *rows).tolist())


class RandomItem(ItemFloor):
    def scores(self, example: Example, context: list[int], candidates: list[int]) -> np.ndarray:
        return np.array([draw(f"floor/{example.id}/{item}", self.settings.seed) / 2**63 for item in candidates])


class Popularity(ItemFloor):
    def scores(self, example: Example, context: list[int], candidates: list[int]) -> np.ndarray:
        return self.by_item[candidates].sum(1)


class CoOccurrence(ItemFloor):
    """How often a candidate shares a training basket with a given item. Popularity breaks ties."""

    def scores(self, example: Example, context: list[int], candidates: list[int]) -> np.ndarray:
        baskets = self.by_item[candidates]
        popularity = baskets.sum(1)
        return baskets @ self.by_item[context].sum(0) + popularity / (popularity.max() + 1)


class TfIdf(ItemFloor):
    """The sum of the cosines between a candidate's title and the given ones."""

    def scores(self, example: Example, context: list[int], candidates: list[int]) -> np.ndarray:
        titles = self.task.catalogue.tfidf
        return titles[candidates] @ titles[context].sum(0)
