"""Loads an export of `linear`."""

from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from lit_modules.classic.schema import Schema
from lit_modules.classic.scorer import LinearScorer


def load(folder: Path, schema: Schema, details: dict[str, Any]) -> LinearScorer:
    model = LinearScorer(schema)
    model.load_state(load_file(folder / "model.safetensors"))
    return model
