"""`boosted` for items: LightGBM on title, photo and basket features."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from datamodules.files.cache import write_json
from datamodules.purchases import Purchases
from datamodules.task import Task
from lit_modules.features.vectors import check_files, vector_inputs
from lit_modules.recommenders.boosted_model import grow_trees, predicted
from lit_modules.recommenders.feature_step import feature_tables, modalities, spaces_of
from lit_modules.recommenders.linear_model import LinearModel
from lit_modules.recommenders.pair_features import PairFeatures, Space
from lit_modules.recommenders.questions import Question
from lit_modules.recommenders.ranker import Ranker
from lit_modules.recommenders.recommender import FILE, Recommender, reading
from lit_modules.recommenders.settings import SHORTLIST, BoostedRankerSettings
from lit_modules.settings import ItemVectorSettings

if TYPE_CHECKING:
    from lightgbm import Booster


class BoostedRecommender(Recommender[PairFeatures]):
    def __init__(self, task: Task, spaces: dict[str, Space], linear: LinearModel, trees: "Booster") -> None:
        super().__init__(task)
        self.spaces = spaces
        self.linear = linear
        self.trees = trees

    @classmethod
    def restored(cls, task: Task, settings: ItemVectorSettings, folder: Path) -> Self:
        from lightgbm.basic import Booster, LightGBMError

        with reading(folder, LightGBMError) as stored:
            linear = LinearModel.of(stored["linear"])
            trees = Booster(model_str=stored["trees"])
            names = [name for name in modalities(task, settings) if name in stored["vectors"]]
        return cls(task, spaces_of(task, settings, names), linear, trees)

    def features_of(self, purchases: Purchases) -> PairFeatures:
        return PairFeatures(self.task.catalogue, purchases, self.spaces, self.linear)

    def scored(self, features: PairFeatures, questions: Sequence[Question]) -> tuple[list[Question], np.ndarray]:
        listed = self.linear.shortlisted(features.evidence, questions, SHORTLIST)
        return listed, predicted(self.trees, features.columns(listed))

    def save(self, folder: Path) -> None:
        stored = {"linear": self.linear.coefficients, "vectors": list(self.spaces)}
        write_json(folder / FILE, stored | {"trees": self.trees.model_to_string()})


class BoostedRanker(Ranker):
    Settings = BoostedRankerSettings
    settings: BoostedRankerSettings
    recommender: BoostedRecommender

    def check(self) -> None:
        check_files(self.task, self.settings, modalities(self.task, self.settings))

    def inputs(self) -> dict[str, Any]:
        vectors = vector_inputs(self.task, self.settings, modalities(self.task, self.settings))
        return super().inputs() | {"vector_inputs": vectors}

    def features(self) -> list[str]:
        return list(self.recommender.spaces)

    def learn(self) -> None:
        task = self.task
        spaces = spaces_of(task, self.settings, modalities(task, self.settings))
        tables = feature_tables(task, self.settings, spaces, task.train, task.validation)
        trees = grow_trees(tables.train, tables.validation, tables.names, self.settings.trees, self.settings.seed)
        self.recommender = BoostedRecommender(task, spaces, tables.linear, trees)

    def restore(self, folder: Path) -> None:
        self.recommender = BoostedRecommender.restored(self.task, self.settings, folder)

    def export(self, folder: Path) -> None:
        super().export(folder)
        self.recommender.trees.save_model(folder / "trees.txt")
