"""`linear` on text, as a method and as a floor."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file, save_file

from datamodules.examples import Example, Examples
from datamodules.files.cache import built_once, cache_folder
from datamodules.hashing import digest, digest_files
from datamodules.task import Task
from lit_modules.answer import Answer
from lit_modules.baselines.floors import TrainedFloor
from lit_modules.classic.schema import Schema
from lit_modules.classic.scorer import LinearScorer
from lit_modules.classic.settings import LinearSettings
from lit_modules.classic.spans import spans_of
from lit_modules.classic.system import WEIGHTS, TextEstimator
from lit_modules.classic.tagger import LinearTagger

FLOOR_ROWS = 10_000
"""Where the run trains nothing, the floor learns from so many training rows at most."""


class Linear(TextEstimator):
    Settings = LinearSettings
    formats = ("label", "grade", "tags", "attributes")

    @staticmethod
    def new_model(schema: Schema) -> LinearScorer | LinearTagger:
        spans = spans_of(schema)
        return LinearTagger(schema, spans) if spans else LinearScorer(schema)

    @property
    def chooses_on_validation(self) -> bool:
        return False

    def loaders(self) -> set[str]:
        return {"tagger" if spans_of(self.schema) else "linear"}

    def learn(self) -> None:
        self.model = self.new_model(self.schema)
        self.model.fit(self.only_task().train, self.settings.seed)


class LinearFloor(TrainedFloor):
    """Learns from the rows that the run's method learns from, so that the two differ only in the model."""

    formats = Linear.formats

    @cached_property
    def examples(self) -> Examples:
        if self.settings.trains and len(self.task.train):
            return self.task.train
        return self.task.training_sample(FLOOR_ROWS)

    def applies(self) -> bool:
        return super().applies() and bool(self.task.settings.prompt.fields)

    def inputs(self) -> dict[str, Any]:
        return {"examples": self.examples.fingerprint()} if super().applies() else {}

    def prepare(self, pretrained: None) -> None:
        """The fit is cached, since the runs that one compares share it."""
        schema = Schema.of(self.task.settings)
        self.model = Linear.new_model(schema)
        code = digest_files(Path(__file__).parent.glob("*.py"))
        key = digest([schema, self.examples.fingerprint(), self.settings.seed, code])
        self.model.load_state(load_file(built_once(cache_folder("floors") / key, self._fit) / WEIGHTS))

    def _fit(self, folder: Path) -> None:
        self.model.fit(self.examples, self.settings.seed)
        save_file(self.model.state(), folder / WEIGHTS)

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        return self.model.answer(examples)
