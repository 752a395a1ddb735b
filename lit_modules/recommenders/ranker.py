"""What the methods `linear` and `boosted` share for items."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datamodules.examples import Example
from datamodules.settings import ITEM_KINDS
from datamodules.task import Task
from lit_modules.answer import Answer
from lit_modules.estimator import Estimator
from lit_modules.recommenders import related
from lit_modules.recommenders.recommender import Recommender


class Ranker(Estimator):
    """Its `learn` and `restore` set the recommender that answers."""

    formats = ITEM_KINDS
    ranks_catalogue = True
    recommender: Recommender

    @property
    def task(self) -> Task:
        return self.only_task()

    def check(self) -> None:
        self.only_task()

    def inputs(self) -> dict[str, Any]:
        return {"purchases": self.task.catalogue.purchases.fingerprint}

    def stage_hyperparameters(self) -> list[dict[str, Any]]:
        data = {"catalogue": self.task.catalogue.fingerprint, "whole_catalogue": self.task.settings.candidates == "all"}
        return [stage | data | self.inputs() for stage in super().stage_hyperparameters()]

    def save(self, folder: Path) -> None:
        self.recommender.save(folder)

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        answers = self.recommender.answers(examples)
        self.on_progress(len(examples))
        return answers

    def export(self, folder: Path) -> None:
        self.save(folder)
        related.write_related(self, folder)

    def usage(self) -> str:
        return related.USAGE
