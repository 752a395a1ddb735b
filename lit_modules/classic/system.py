"""What `linear` and `boosted` share as methods: a model whose whole state is arrays."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from datamodules.errors import UserError, first_line
from datamodules.examples import Example
from datamodules.files.cache import write_json
from datamodules.task import Task
from lit_modules.answer import Answer
from lit_modules.classic.schema import Schema
from lit_modules.estimator import Estimator
from lit_modules.settings import SystemSettings
from lit_modules.standalone.predictor import describe

WEIGHTS = "model.safetensors"
SCHEMA = "text_config.json"


class TextModel(Protocol):
    def answer(self, examples: Sequence[Example]) -> list[Answer]: ...

    def state(self) -> dict[str, np.ndarray]: ...

    def load_state(self, state: dict[str, np.ndarray]) -> None: ...


class TextEstimator(Estimator):
    model: Any = None

    @staticmethod
    def new_model(schema: Schema) -> TextModel:
        raise NotImplementedError

    def __init__(self, name: str, settings: SystemSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__(name, settings, tasks)
        self.schema = Schema.of(self.only_task().settings)

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        if self.model is None:
            raise UserError(f"'{self.name}' has learnt nothing yet. Fit it first, or pass a checkpoint to --adapter.")
        answers = self.model.answer(examples)
        self.on_progress(len(examples))
        return answers

    def save(self, folder: Path) -> None:
        save_file(self.model.state(), folder / WEIGHTS)
        write_json(folder / SCHEMA, self.schema._asdict())

    def restore(self, folder: Path) -> None:
        model = self.new_model(self.schema)
        try:
            if Schema(**json.loads((folder / SCHEMA).read_bytes())) != self.schema:
                raise UserError(f"{folder} was trained on other labels or fields. Use its own task, or train again.")
            model.load_state(load_file(folder / WEIGHTS))
        except (OSError, ValueError, TypeError, LookupError, SafetensorError) as error:
            raise UserError(f"{folder} holds no whole model ({first_line(error)}). Train it again.") from error
        self.model = model

    def export(self, folder: Path) -> None:
        save_file(self.model.state(), folder / WEIGHTS)
        describe(folder, self.loaders().pop(), self.schema)
