"""What the fitted rankers share: the purchases that they may know, and their way from examples to answers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from scipy.special import log_softmax

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.purchases import Purchases
from datamodules.task import Task
from datamodules.whole_catalogue import TOP, with_candidates
from lit_modules.answer import Answer
from lit_modules.recommenders.evidence import blocks
from lit_modules.recommenders.questions import Question, about_whole_orders, questions_of

FILE = "ranker_config.json"
Features = TypeVar("Features")
Scored = tuple[Example, np.ndarray]
"""An example, and a score for each of its candidates."""


def validation_baskets(task: Task) -> np.ndarray:
    """Gives the training baskets that end in the answer of a validation question."""
    numbers = task.catalogue.basket_numbers
    return np.array([numbers[group] for group, _ in task.validation_targets() if group in numbers], dtype=int)


def training_purchases(task: Task) -> Purchases:
    return task.catalogue.purchases.before_last_order(validation_baskets(task))


def as_tested(task: Task, examples: Iterable[Example]) -> list[Question]:
    """A ranker that is tested on the whole catalogue also learns on it, and not on the drawn negatives."""
    questions = questions_of(task.catalogue, examples)
    if task.settings.candidates != "all":
        return questions
    return [replace(question, candidates=question.candidates[:0]) for question in questions]


def training_questions(task: Task, examples: Iterable[Example]) -> list[Question]:
    questions = as_tested(task, examples)
    if task.catalogue.repeats and task.settings.candidates == "all":
        return about_whole_orders(task.catalogue.purchases, questions)
    return questions


def has_ranker(folder: Path) -> bool:
    return (folder / FILE).exists()


@contextmanager
def reading(folder: Path, *more_errors: type[Exception]) -> Iterator[dict[str, Any]]:
    """Yields a checkpoint's ranker, and blames the file for any fault in building a model from it."""
    errors: tuple[type[Exception], ...] = (
        FileNotFoundError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        *more_errors,
    )
    try:
        yield json.loads((folder / FILE).read_bytes())
    except errors as error:
        raise UserError(
            f"{folder / FILE} is missing, damaged or of another method. Restore it, or train again."
        ) from error


class Recommender(ABC, Generic[Features]):
    """A fitted model that answers a task's held-out questions."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._features: dict[bool, Features] = {}

    @abstractmethod
    def features_of(self, purchases: Purchases) -> Features:
        """Builds whatever describes a candidate, from these purchases alone."""

    @abstractmethod
    def scored(self, features: Features, questions: Sequence[Question]) -> tuple[list[Question], np.ndarray]:
        """Gives the questions, with a shortlist for any without candidates, and the scores of all their candidates."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @cached_property
    def _validation_baskets(self) -> set[int]:
        return set(validation_baskets(self.task).tolist())

    def _features_for(self, questions: Sequence[Question]) -> Features:
        validating = any(question.basket in self._validation_baskets for question in questions)
        if validating not in self._features:
            purchases = training_purchases(self.task) if validating else self.task.catalogue.purchases
            self._features[validating] = self.features_of(purchases)
        return self._features[validating]

    def listed(self, examples: Sequence[Example], count: int, features: Features | None = None) -> Iterator[Scored]:
        """Scores each example's candidates. One without any gets the best `count` of the whole catalogue."""
        catalogue = self.task.catalogue
        for block in blocks(examples):
            questions = questions_of(catalogue, block)
            questions, every = self.scored(features or self._features_for(questions), questions)
            stops = np.cumsum([len(question.candidates) for question in questions])
            for example, question, scores in zip(block, questions, np.split(every, stops[:-1]), strict=True):
                if example.fields["candidate_ids"]:
                    yield example, scores
                else:
                    best = np.argsort(-scores, kind="stable")[:count]
                    yield with_candidates(catalogue, example, question.candidates[best]), scores[best]

    def answers(self, examples: Sequence[Example]) -> list[Answer]:
        return [
            Answer.scored(self.task, example, log_softmax(scores).tolist())
            for example, scores in self.listed(examples, TOP)
        ]
