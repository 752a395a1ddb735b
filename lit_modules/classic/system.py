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
from lit_modules.classic.schema import Schema
from lit_modules.estimator import Estimator
from lit_modules.system import Answer

WEIGHTS = "model.safetensors"
SCHEMA = "text_config.json"
USAGE = """## Use

The model needs aislebench, and neither its run nor its data. A row has the fields {fields}.

```python
from {module} import {name}

model = {name}.exported("path/to/this/folder")
predictions = model.predict([{row}])
```"""


class TextModel(Protocol):
    def answer(self, examples: Sequence[Example]) -> list[Answer]: ...

    def state(self) -> dict[str, np.ndarray]: ...

    def load_state(self, state: dict[str, np.ndarray]) -> None: ...


class Exported:
    """A model from `lightning export`, which answers plain rows."""

    def __init__(self, schema: Schema, model: TextModel) -> None:
        self.schema = schema
        self.model = model

    def predict(self, rows: Sequence[Mapping[str, str]]) -> list[Any]:
        examples = [Example("", "", "", self._fields(row), [], None) for row in rows]
        return [answer.prediction for answer in self.model.answer(examples)] if examples else []

    def _fields(self, row: Mapping[str, str]) -> dict[str, Any]:
        if missing := [name for name in self.schema.fields if name not in row]:
            raise UserError(f"A row lacks the field '{missing[0]}'. Give it, if only as an empty text.")
        return {**row, "tokens": row[self.schema.fields[0]].split()} if self.schema.kind == "tags" else dict(row)


class TextEstimator(Estimator):
    model: Any

    @staticmethod
    def new_model(schema: Schema) -> TextModel:
        raise NotImplementedError

    @property
    def schema(self) -> Schema:
        return Schema.of(self.only_task().settings)

    def check(self) -> None:
        super().check()
        if not self.schema.fields:
            raise UserError(f"'{self.name}' reads the fields that the prompt names, and it names none. Add one.")

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        answers = self.model.answer(examples)
        self.on_progress(len(examples))
        return answers

    def save(self, folder: Path) -> None:
        save_file(self.model.state(), folder / WEIGHTS)
        write_json(folder / SCHEMA, self.schema._asdict())

    def restore(self, folder: Path) -> None:
        exported = self.exported(folder)
        if exported.schema != self.schema:
            raise UserError(f"{folder} was trained on other labels or fields. Use its own task, or train again.")
        self.model = exported.model

    def export(self, folder: Path) -> None:
        self.save(folder)

    def usage(self) -> str:
        return USAGE.format(
            fields=", ".join(f"`{name}`" for name in self.schema.fields),
            module=type(self).__module__,
            name=type(self).__name__,
            row=json.dumps(dict.fromkeys(self.schema.fields, "...")),
        )

    @classmethod
    def exported(cls, folder: str | Path) -> Exported:
        """Loads a checkpoint or an export."""
        try:
            schema = Schema(**json.loads(Path(folder, SCHEMA).read_bytes()))
            model = cls.new_model(schema)
            model.load_state(load_file(Path(folder, WEIGHTS)))
        except (OSError, ValueError, TypeError, LookupError, SafetensorError) as error:
            cause = first_line(error)
            raise UserError(f"{folder} holds no whole {cls.__name__} model ({cause}). Train it again.") from error
        return Exported(schema, model)
