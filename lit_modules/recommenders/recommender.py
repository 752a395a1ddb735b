"""What the fitted rankers share: the purchases that they may know, and their way from examples to answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from datamodules.catalogue import Catalogue
from datamodules.examples import Example
from datamodules.task import Task
from lit_modules.recommenders.evidence import blocks
from lit_modules.recommenders.purchases import Purchases
from lit_modules.recommenders.questions import Question, questions_of
from lit_modules.system import Answer

TOP = 20
"""An answer about the whole catalogue holds so many items, which is as far as any metric looks."""


def known_purchases(task: Task, split: str) -> Purchases:
    """Gives the training purchases that do not give away the answers of a held-out split."""
    catalogue = task.catalogue
    asked = task.validation_targets() if split == "validation" else []
    return catalogue.purchases.before_last_order(
        np.array([catalogue.basket_numbers.get(name, -1) for name, _ in asked])
    )


def training_questions(task: Task, examples: Sequence[Example]) -> list[Question]:
    """A ranker that is tested on the whole catalogue also learns on it, and not on the drawn negatives."""
    questions = questions_of(task.catalogue, examples)
    if task.settings.candidates != "all":
        return questions
    return [replace(question, candidates=question.candidates[:0]) for question in questions]


def with_candidates(catalogue: Catalogue, example: Example, items: np.ndarray) -> Example:
    offered = {
        "candidates": [catalogue.titles[item] for item in items],
        "candidate_ids": [catalogue.ids[item] for item in items],
    }
    return replace(example, fields=example.fields | offered)


class Recommender(ABC):
    """A fitted model with the purchases that it draws on."""

    def __init__(self, task: Task) -> None:
        self.task = task

    @abstractmethod
    def scored(self, questions: Sequence[Question], count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each question's candidates and their scores. One without any gets at least the best `count`."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def listed(self, examples: Sequence[Example], count: int) -> Iterator[tuple[Example, np.ndarray]]:
        """Yields each example with the scores of its candidates. One without any gets the best `count`."""
        catalogue = self.task.catalogue
        questions = questions_of(catalogue, examples)
        scored = (pair for block in blocks(questions) for pair in self.scored(block, count))
        for example, (items, scores) in zip(examples, scored, strict=True):
            if example.fields["candidate_ids"]:
                yield example, scores
            else:
                best = np.argsort(-scores, kind="stable")[:count]
                yield with_candidates(catalogue, example, items[best]), scores[best]

    def answers(self, examples: Sequence[Example]) -> list[Answer]:
        return [
            Answer.scored(self.task, example, log_softmax(scores).tolist())
            for example, scores in self.listed(examples, TOP)
        ]
