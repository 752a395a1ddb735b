"""Loads an export of `boosted`."""

from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from lit_modules.classic.schema import Schema
from lit_modules.classic.trees import PairTrees


def load(folder: Path, schema: Schema, details: dict[str, Any]) -> PairTrees:
    model = PairTrees(schema)
    model.load_state(load_file(folder / "model.safetensors"))
    return model
