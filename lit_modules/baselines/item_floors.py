"""Floors that give each candidate a score."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from datamodules import splits
from datamodules.examples import Example
from datamodules.hashing import digest, stable_hash
from datamodules.task import Task
from datamodules.whole_catalogue import narrowed
from lit_modules.answer import Answer
from lit_modules.baselines.floors import Floor

BLIND_QUESTIONS = 2000
EVERY_ITEM = slice(None)
Offered = list[int] | slice


def _rows(matrix: csr_array, candidates: Offered) -> csr_array:
    """A slice of a sparse matrix would be a copy, even of all its rows."""
    return matrix if candidates is EVERY_ITEM else matrix[candidates]


class ItemFloor(Floor):
    formats = ("choice", "ranking")

    @cached_property
    def by_item(self) -> csr_array:
        """The baskets of each item. A user's history holds the validation target, which must then go."""
        tested = self.task.validation_targets() if self.task.settings.test_on == "validation" else []
        return self.task.catalogue.baskets_without(tested).T.tocsr()

    @cached_property
    def counts(self) -> np.ndarray:
        """For each item, the number of its baskets."""
        return self.by_item.sum(1).astype(int)

    def scores(self, example: Example, context: list[int], candidates: Offered) -> np.ndarray:
        """Scores the candidates, which are EVERY_ITEM where the example lists none."""
        raise NotImplementedError

    def judged(self, task: Task, example: Example) -> Answer:
        context = task.catalogue.rows(example.fields["context_ids"])
        if listed := task.catalogue.rows(example.fields["candidate_ids"]):
            scores = self.scores(example, context, listed)
        else:
            example, scores = narrowed(task.catalogue, example, self.scores(example, context, EVERY_ITEM))
        return Answer.scored(task, example, scores.tolist())


class RandomItem(ItemFloor):
    def scores(self, example: Example, context: list[int], candidates: Offered) -> np.ndarray:
        key = self.task.chance_key(example)
        if isinstance(candidates, slice):
            random = np.random.default_rng(stable_hash(f"floor/{key}", self.settings.seed))
            return random.random(len(self.task.catalogue.ids))
        return np.array([stable_hash(f"floor/{key}/{item}", self.settings.seed) / 2**63 for item in candidates])


class Popularity(ItemFloor):
    def scores(self, example: Example, context: list[int], candidates: Offered) -> np.ndarray:
        return self.counts[candidates].astype(float)


class CoOccurrence(ItemFloor):
    """How often a candidate shares a training basket with a given item. Popularity breaks ties."""

    def scores(self, example: Example, context: list[int], candidates: Offered) -> np.ndarray:
        baskets = _rows(self.by_item, candidates)
        popularity = baskets.sum(1)
        return baskets @ self.by_item[context].sum(0) + popularity / (popularity.max() + 1)


class TfIdf(ItemFloor):
    """The sum of the cosines between a candidate's title and the given ones."""

    def scores(self, example: Example, context: list[int], candidates: Offered) -> np.ndarray:
        titles = self.task.catalogue.tfidf
        return _rows(titles, candidates) @ titles[context].sum(0)


class Blind(ItemFloor):
    """Learns from the candidate alone, by its training count. Above chance, it shows a shortcut."""

    def applies(self) -> bool:
        return any(len(self.task.pools[split]) for split in self._learnt_splits())

    def inputs(self) -> dict[str, Any]:
        return {split: digest(self.task.pools[split]["id"].tolist()) for split in self._learnt_splits()}

    def _learnt_splits(self) -> list[str]:
        return [split for split in ("train", "validation") if split != self.task.settings.test_on]

    def prepare(self, pretrained: None) -> None:
        from sklearn.linear_model import LogisticRegression

        task = self.task
        candidates = []
        counts = []
        is_target = []
        for split in self._learnt_splits():
            for example in task.read(splits.sample(task.pools[split], BLIND_QUESTIONS, task.split_seed)):
                for item in task.catalogue.rows(example.fields["candidate_ids"]):
                    candidates.append(item)
                    is_target.append(task.catalogue.ids[item] == example.target)
                    counts.append(self.counts[item] - self._counts_itself(example, item, is_target[-1]))
        self.model = LogisticRegression(max_iter=200).fit(self._features(candidates, np.array(counts)), is_target)

    def _counts_itself(self, example: Example, item: int, is_target: bool) -> bool:
        """A test target's count never includes its own basket, so a training target's must not."""
        basket = self.task.catalogue.basket_numbers.get(example.group)
        return is_target and basket is not None and bool(self.by_item[item, basket])

    def _features(self, items: list[int], counts: np.ndarray) -> csr_array:
        """A step at each power of the square root of two lets the score be any function of the count."""
        steps = counts[:, None] >= np.unique(np.round(2 ** np.arange(0, 16, 0.5)))
        return csr_array(steps.astype(np.float32))

    @cached_property
    def _by_item_score(self) -> np.ndarray:
        return self.model.decision_function(self._features(list(range(len(self.counts))), self.counts))

    def scores(self, example: Example, context: list[int], candidates: Offered) -> np.ndarray:
        return self._by_item_score[candidates]


class BlindTitle(Blind):
    """Also reads the candidate's title. It shows where some kinds of item are the target more often than others."""

    def _features(self, items: list[int], counts: np.ndarray) -> csr_array:
        return hstack([super()._features(items, counts), self.task.catalogue.tfidf[items]], format="csr")
