"""`boosted` on pairs of texts."""

from datamodules.errors import UserError
from lit_modules.classic.schema import Schema, Sides
from lit_modules.classic.settings import BoostedSettings
from lit_modules.classic.svm import FEW_LABELS
from lit_modules.classic.system import TextEstimator
from lit_modules.classic.targets import targets_of
from lit_modules.classic.trees import PairTrees


class Boosted(TextEstimator):
    Settings = BoostedSettings
    settings: BoostedSettings
    formats = ("label", "grade")

    @staticmethod
    def new_model(schema: Schema) -> PairTrees:
        return PairTrees(schema)

    def check(self) -> None:
        super().check()
        if not Sides.of(self.schema.fields) or targets_of(self.schema).outputs > FEW_LABELS:
            raise UserError(
                f"'{self.name}' judges a pair of texts, so it needs two fields or more and {FEW_LABELS} labels at "
                f"most. Use --method linear or --method encoder for {self.only_task().name}."
            )

    def loaders(self) -> set[str]:
        return {"boosted"}

    def learn(self) -> None:
        task = self.only_task()
        self.model = self.new_model(self.schema)
        self.model.fit(task.train, task.validation, self.settings.trees, self.settings.leaves, self.settings.seed)
