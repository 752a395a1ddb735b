"""An exported model, which answers plain rows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.formats.label import Label
from datamodules.text import flat_text
from lit_modules.answer import Answer
from lit_modules.classic.schema import Schema

FILE = "predictor.json"
THRESHOLDS = "thresholds.json"


class Predictor:
    def __init__(self, folder: str | Path) -> None:
        stored = json.loads(Path(folder, FILE).read_bytes())
        self.schema = Schema(**stored["schema"])
        self.model = import_module(f"{__package__}.{stored['loader']}").load(Path(folder), self.schema, stored)
        path = Path(folder, THRESHOLDS)
        self.threshold = next(iter(json.loads(path.read_bytes()).values())) if path.exists() else None

    def predict(self, rows: Sequence[Mapping[str, Any]]) -> list[Any]:
        examples = [Example("", "", "", self._fields(row), [], None) for row in rows]
        return [answer.prediction for answer in self.answer(examples)]

    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        return list(map(self._decided, self.model.answer(examples))) if examples else []

    def _decided(self, answer: Answer) -> Answer:
        if not (self.threshold and answer.scores):
            return answer
        labels = Label(self.schema.labels, self.threshold["positive"])
        return replace(answer, prediction=labels.decided(answer.prediction, answer.scores, self.threshold["log_odds"]))

    def _fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        if missing := [name for name in self.schema.fields if name not in row]:
            raise UserError(f"A row lacks the field '{missing[0]}'. Give it, if only as an empty text.")
        if self.schema.kind == "tags":
            return {**row, "tokens": flat_text(row[self.schema.fields[0]]).split()}
        return dict(row)


def describe(folder: Path, loader: str, schema: Schema, **details: Any) -> None:
    """Writes what `Predictor` reads first. `loader` is a module of this package."""
    content = {"loader": loader, "schema": schema._asdict() | {"by_category": dict(schema.by_category)}, **details}
    (folder / FILE).write_text(json.dumps(content, indent=2))
