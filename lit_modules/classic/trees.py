"""Boosted trees on the overlap of two sides and on a linear model's scores."""

from collections.abc import Iterable, Sequence
from typing import Any

import lightgbm
import numpy as np

from datamodules.examples import Example
from lit_modules.answer import Answer
from lit_modules.classic.features import shards
from lit_modules.classic.schema import Schema
from lit_modules.classic.scorer import LinearScorer
from lit_modules.classic.targets import LabelTargets

PARAMETERS = {
    "learning_rate": 0.05,
    "feature_fraction": 0.3,
    "lambda_l2": 5.0,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "feature_pre_filter": False,
    "verbosity": -1,
}
PATIENCE = 50


class PairTrees:
    """Trees cannot read a million sparse terms, so the linear model reads those for them."""

    def __init__(self, schema: Schema) -> None:
        self.linear = LinearScorer(schema)
        self.targets = self.linear.targets

    def fit(
        self, examples: Iterable[Example], validation: Iterable[Example], trees: int, leaves: int, seed: int
    ) -> None:
        """Keeps as many of the `trees` as have the least loss on `validation`, or all if that is empty."""
        table, numbers = self._labelled(examples, seed)
        parameters = PARAMETERS | self._objective()
        parameters |= {"num_leaves": leaves, "min_data_in_leaf": min(20, 1 + len(table) // 20), "seed": seed % 2**31}
        training = lightgbm.Dataset(table, numbers, params=parameters)
        held_out = []
        if checked := list(validation):
            held_out.append(training.create_valid(self._table(checked), self.targets.numbers(checked)))
        stopping = [lightgbm.early_stopping(PATIENCE, verbose=False)] if held_out else []
        self.booster = lightgbm.train(parameters, training, trees, held_out, callbacks=list(stopping))

    def _objective(self) -> dict[str, Any]:
        if not isinstance(self.targets, LabelTargets):
            return {"objective": "regression"}
        if self.targets.outputs <= 2:
            return {"objective": "binary"}
        return {"objective": "multiclass", "num_class": self.targets.outputs}

    def _labelled(self, examples: Iterable[Example], seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The linear model learns from the first shard. No row's score comes from a model that has seen the row."""
        tables: list[np.ndarray] = []
        numbers = []
        for shard in shards(examples, self.linear.features.fields):
            numbers.append(self.targets.numbers(shard))
            if tables:
                tables.append(self._table(shard))
                continue
            block = self.linear.block(shard, seed)
            self.linear.fit_first_block(*block, seed)
            tables.append(np.hstack([block.features.overlap, self.linear.out_of_fold(*block, seed)]))
        return np.concatenate(tables), np.concatenate(numbers)

    def _table(self, examples: Sequence[Example]) -> np.ndarray:
        features = self.linear.features(examples)
        return np.hstack([features.overlap, self.linear.scores(features)], dtype=np.float32)

    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        scores = np.reshape(self.booster.predict(self._table(examples), raw_score=True), (len(examples), -1))
        if self.targets.outputs == 2:
            scores = np.hstack([np.zeros_like(scores), scores])
        return self.targets.answers(examples, scores)

    def state(self) -> dict[str, np.ndarray]:
        return {**self.linear.state(), "trees": np.frombuffer(self.booster.model_to_string().encode(), np.uint8)}

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        self.linear.load_state(state)
        self.booster = lightgbm.Booster(model_str=state["trees"].tobytes().decode())
