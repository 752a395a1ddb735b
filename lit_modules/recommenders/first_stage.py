"""`boosted` as the stage before a language model. It gives the shortlist, and the start of `per-candidate`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from datamodules import splits
from datamodules.catalogue import title_key
from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.formats.items import MAX_LETTERS, Choice
from datamodules.hashing import digest
from datamodules.task import Task
from datamodules.whole_catalogue import with_candidates
from lit_modules.features.vectors import vector_inputs
from lit_modules.recommenders.boosted import BoostedRecommender
from lit_modules.recommenders.boosted_model import grow_trees
from lit_modules.recommenders.feature_step import (
    MAX_FOLDS,
    MAX_QUESTIONS,
    FeatureTables,
    feature_tables,
    modalities,
    spaces_of,
)
from lit_modules.recommenders.pair_features import Space
from lit_modules.recommenders.questions import folds, questions_of
from lit_modules.recommenders.recommender import Scored, has_ranker, training_purchases
from lit_modules.recommenders.settings import BoostedFloorSettings, TreeSettings
from lit_modules.settings import SystemSettings

VALIDATION_QUESTIONS = 2000
TREE_FOLDS = 5


class FirstStage:
    """It is `boosted` with its defaults, whatever few questions the language model learns from."""

    def __init__(self, task: Task, settings: SystemSettings) -> None:
        self.task = task
        shared = settings.model_dump(include=set(BoostedFloorSettings.model_fields))
        self.settings = BoostedFloorSettings(**shared | task.settings.options.get("BoostedFloor", {}))

    def inputs(self) -> dict[str, Any]:
        """Gives a fingerprint of all that its weights rest on."""
        task = self.task
        return {
            "catalogue": [task.catalogue.fingerprint, task.catalogue.purchases.fingerprint],
            "questions": digest([task.pools[split]["id"].tolist() for split in ("train", "validation")]),
            "features": self.settings.features.model_dump(),
            "vectors": vector_inputs(task, self.settings, modalities(task, self.settings)),
            "shortlist": self.settings.top if task.settings.candidates == "all" else None,
        }

    @cached_property
    def _spaces(self) -> dict[str, Space]:
        return spaces_of(self.task, self.settings, modalities(self.task, self.settings))

    def _tables(self) -> FeatureTables:
        task = self.task
        train = splits.sample(task.pools["train"], MAX_QUESTIONS, self.settings.seed)
        validation = splits.sample(task.pools["validation"], VALIDATION_QUESTIONS, task.split_seed)
        validation = validation.sort_values(["group", "id"])
        examples = (task.read(rows).pick(rows["id"]) for rows in (train, validation))
        return feature_tables(task, self.settings, self._spaces, *examples)

    @cached_property
    def recommender(self) -> BoostedRecommender:
        if self.settings.adapter and has_ranker(Path(self.settings.adapter)):
            return BoostedRecommender.restored(self.task, self.settings, Path(self.settings.adapter))
        if self.task.pools["train"].empty:
            raise UserError(
                f"{self.task.source.path} has no training questions, from which `boosted` could learn a shortlist. "
                "Add some, or set candidates to a number."
            )
        tables = self._tables()
        trees = grow_trees(tables.train, tables.validation, tables.names, TreeSettings(), self.settings.seed)
        return BoostedRecommender(self.task, self._spaces, tables.linear, trees)

    def restore(self, folder: Path) -> None:
        self.recommender = BoostedRecommender.restored(self.task, self.settings, folder)

    def scored(self, examples: Sequence[Example]) -> Iterator[Scored]:
        return self.recommender.listed(examples, self.settings.top)

    def for_prompts(self, examples: Sequence[Example]) -> Iterator[Example]:
        """Gives shortlists that one prompt can show: no title comes twice, and a choice has a letter for each."""
        catalogue = self.task.catalogue
        count = MAX_LETTERS if isinstance(self.task.format, Choice) else None
        for example, _ in self.scored(examples):
            by_title: dict[str, int] = {}
            for item in catalogue.rows(example.fields["candidate_ids"]):
                by_title.setdefault(title_key(catalogue.titles[item]), item)
            yield with_candidates(catalogue, example, list(by_title.values())[:count])

    def out_of_fold(self, examples: Sequence[Example]) -> Iterator[Scored]:
        """Scores training examples, in any order, by purchases and by trees that have not seen their baskets."""
        task = self.task
        tables = self._tables()
        settings = TreeSettings(max_trees=max(1, self.recommender.trees.num_trees()))
        recommenders = []
        for fold in range(TREE_FOLDS):
            others = tables.train.of_questions(tables.train.baskets % TREE_FOLDS != fold)
            trees = grow_trees(others, None, tables.names, settings, self.settings.seed)
            recommenders.append(BoostedRecommender(task, self._spaces, tables.linear, trees))
        if task.settings.candidates == "all":
            examples = [with_candidates(task.catalogue, example, []) for example in examples]
        questions = questions_of(task.catalogue, examples)
        for places, known in folds(training_purchases(task), questions, MAX_FOLDS):
            features = self.recommender.features_of(known)
            for fold, recommender in enumerate(recommenders):
                held_out = [examples[place] for place in places if questions[place].basket % TREE_FOLDS == fold]
                yield from recommender.listed(held_out, self.settings.top, features)
