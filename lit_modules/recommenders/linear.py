"""`linear` for items: a linear model of title overlap, co-occurrence and counts. It needs no download."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from datamodules.examples import Example
from datamodules.files.cache import write_json
from datamodules.purchases import Purchases
from datamodules.task import Task
from datamodules.whole_catalogue import TOP
from lit_modules.recommenders.evidence import Evidence
from lit_modules.recommenders.linear_model import MAX_QUESTIONS, LinearModel, fit_linear
from lit_modules.recommenders.questions import Question
from lit_modules.recommenders.ranker import Ranker
from lit_modules.recommenders.recommender import FILE, Recommender, reading, training_purchases, training_questions
from lit_modules.recommenders.settings import LinearRankerSettings


class LinearRecommender(Recommender[Evidence]):
    def __init__(self, task: Task, model: LinearModel) -> None:
        super().__init__(task)
        self.model = model

    @classmethod
    def fitted(cls, task: Task, examples: Iterable[Example], seed: int) -> Self:
        questions = training_questions(task, islice(examples, MAX_QUESTIONS))
        return cls(task, fit_linear(task.catalogue, training_purchases(task), questions, seed))

    def features_of(self, purchases: Purchases) -> Evidence:
        return Evidence(self.task.catalogue, purchases)

    def scored(self, features: Evidence, questions: Sequence[Question]) -> tuple[list[Question], np.ndarray]:
        listed = self.model.shortlisted(features, questions, TOP)
        return listed, self.model.of_columns(features.columns(listed))

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, {"linear": self.model.coefficients})


class LinearRanker(Ranker):
    Settings = LinearRankerSettings

    def learn(self) -> None:
        self.recommender = LinearRecommender.fitted(self.task, self.task.train, self.settings.seed)

    def restore(self, folder: Path) -> None:
        with reading(folder) as stored:
            self.recommender = LinearRecommender(self.task, LinearModel.of(stored["linear"]))
