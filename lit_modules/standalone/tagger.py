"""Loads an export of `linear` for tags or attributes, which alone needs torch."""

from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from lit_modules.classic.schema import Schema
from lit_modules.classic.spans import spans_of
from lit_modules.classic.tagger import LinearTagger


def load(folder: Path, schema: Schema, details: dict[str, Any]) -> LinearTagger:
    spans = spans_of(schema)
    assert spans
    model = LinearTagger(schema, spans)
    model.load_state(load_file(folder / "model.safetensors"))
    return model
