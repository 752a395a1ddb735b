"""Loads an export of a blend or a cascade."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datamodules.examples import Example
from lit_modules.answer import Answer
from lit_modules.classic.schema import Schema
from lit_modules.ensembles import Rule
from lit_modules.standalone.predictor import Predictor


class ExportedEnsemble:
    def __init__(self, folder: Path, schema: Schema, details: dict[str, Any]) -> None:
        self.rule = Rule(details["weights"], details["unsure_below"])
        self.members = [Predictor(folder / name).answer for name in details["members"]]

    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        return self.rule.answer(self.members, examples)


load = ExportedEnsemble
