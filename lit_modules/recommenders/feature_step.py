"""The cached feature step of `boosted`, which `per-candidate` and the shortlists for language models share."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from datamodules.examples import Examples
from datamodules.files.cache import cached
from datamodules.hashing import digest_files
from datamodules.task import Task
from lit_modules.features.vectors import available, computed
from lit_modules.recommenders.boosted_model import Table, tables
from lit_modules.recommenders.linear_model import LinearModel, fit_linear
from lit_modules.recommenders.pair_features import PairFeatures, Space
from lit_modules.recommenders.questions import folds
from lit_modules.recommenders.recommender import as_tested, training_purchases, training_questions
from lit_modules.settings import ItemVectorSettings

MAX_QUESTIONS = 30_000
MAX_FOLDS = 10
SPLITS = ("train", "validation")


class FeatureTables(NamedTuple):
    linear: LinearModel
    names: list[str]
    train: Table
    validation: Table


def modalities(task: Task, settings: ItemVectorSettings) -> list[str]:
    """LightGCN's vectors of the baskets themselves would have seen the answers. Those of other feedback have not."""
    return available(task, settings, ["title", "media"] if task.catalogue.histories else ["title", "media", "ui"])


def spaces_of(task: Task, settings: ItemVectorSettings, names: Iterable[str]) -> dict[str, Space]:
    vectors = {name: computed(task, settings, name) for name in names}
    return {name: Space(table.numpy()) for name, table in vectors.items() if table.any()}


def feature_tables(
    task: Task, settings: ItemVectorSettings, spaces: dict[str, Space], train: Examples, validation: Examples
) -> FeatureTables:
    """Describes each training question by purchases that lack its answer."""
    catalogue = task.catalogue
    purchases = training_purchases(task)

    def write(path: Path) -> None:
        questions = training_questions(task, islice(train, MAX_QUESTIONS))
        linear = fit_linear(catalogue, purchases, questions, settings.seed)
        random = np.random.default_rng(settings.seed)
        features = PairFeatures(catalogue, purchases, spaces, linear)
        names = list(features.columns(linear.shortlisted(features.evidence, questions[:1], 1)))
        held_out = Table.joined(tables(features, as_tested(task, validation), random), len(names))
        parts = (
            table
            for places, known in folds(purchases, questions, MAX_FOLDS)
            for table in tables(
                PairFeatures(catalogue, known, spaces, linear), [questions[place] for place in places], random
            )
        )
        arrays = {
            f"{split}/{name}": array
            for split, table in zip(SPLITS, (Table.joined(parts, len(names)), held_out), strict=True)
            for name, array in table._asdict().items()
        }
        save_file(arrays, path, {"linear": json.dumps(linear.coefficients), "names": json.dumps(names)})

    key = {
        "examples": [train.fingerprint(), validation.fingerprint()],
        "catalogue": [catalogue.fingerprint, purchases.fingerprint],
        "vectors": {name: space.fingerprint for name, space in spaces.items()},
        "whole_catalogue": task.settings.candidates == "all",
        "cold": catalogue.cold,
        "seed": settings.seed,
        "code": digest_files(Path(__file__).parent.glob("*.py")),
    }
    with safe_open(cached("pair-features", key, write), "numpy") as file:
        return FeatureTables(
            LinearModel.of(json.loads(file.metadata()["linear"])),
            json.loads(file.metadata()["names"]),
            *(Table(*(file.get_tensor(f"{split}/{name}") for name in Table._fields)) for split in SPLITS),
        )
