"""The floors for items that learn, and the one that offers a customer's own purchases again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules import splits
from datamodules.examples import Example
from datamodules.hashing import digest
from datamodules.settings import ITEM_KINDS
from datamodules.task import Task
from lit_modules.answer import Answer
from lit_modules.baselines.floors import TrainedFloor
from lit_modules.baselines.item_floors import ItemFloor, Offered
from lit_modules.recommenders.first_stage import FirstStage
from lit_modules.recommenders.linear import LinearRecommender
from lit_modules.recommenders.linear_model import MAX_QUESTIONS
from lit_modules.recommenders.questions import Question
from lit_modules.recommenders.recommender import Recommender
from lit_modules.recommenders.settings import BoostedFloorSettings


class BuyAgain(ItemFloor):
    """Ranks first what the customer bought in the most orders, then what they bought last, and then what is popular."""

    def applies(self) -> bool:
        return self.task.catalogue.repeats

    def scores(self, example: Example, context: list[int], candidates: Offered) -> np.ndarray:
        question = Question.of(self.task.catalogue, example)
        # Each rule's whole range is less than one step of the rule before it.
        steps = question.ages.max() + 1
        scores = self.counts / (self.counts.max() + 1)
        scores[context] += question.counts * steps + steps - 1 - question.ages
        return scores[candidates]


class RankerFloor(TrainedFloor):
    formats = ITEM_KINDS
    recommender: Recommender

    def inputs(self) -> dict[str, Any]:
        questions = digest(self.task.pools["train"]["id"].tolist())
        return {"purchases": self.task.catalogue.purchases.fingerprint, "questions": questions}

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        return self.recommender.answers(examples)


class LinearRankerFloor(RankerFloor):
    """Is `linear` on the run's own training questions, or on a sample where the run learns from none."""

    def prepare(self, pretrained: None) -> None:
        task = self.task
        examples = task.train
        if not (self.settings.trains and task.learn_from == "train"):
            rows = splits.sample(task.pools["train"], MAX_QUESTIONS, task.split_seed)
            examples = task.read(rows).pick(rows["id"])
        self.recommender = LinearRecommender.fitted(task, examples, self.settings.seed)


class BoostedFloor(RankerFloor):
    """Is the first stage of the run's language model, so the paired test against it shows what that model adds."""

    Settings = BoostedFloorSettings
    settings: BoostedFloorSettings

    def inputs(self) -> dict[str, Any]:
        return FirstStage(self.task, self.settings).inputs()

    def prepare(self, pretrained: None) -> None:
        self.recommender = FirstStage(self.task, self.settings).recommender
