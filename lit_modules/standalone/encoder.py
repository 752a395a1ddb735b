"""Loads an export of `encoder`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import load_file
from transformers import AutoTokenizer

from datamodules.examples import Example
from lit_modules.answer import Answer
from lit_modules.classic.schema import Schema
from lit_modules.encoders.forward import fastest_forward
from lit_modules.encoders.heads import HEAD_FILE, head_for
from lit_modules.encoders.inputs import RowTokenizer

BATCH_ROWS = 32


class ExportedEncoder:
    def __init__(self, folder: Path, schema: Schema, details: dict[str, Any]) -> None:
        self.head = head_for(schema)
        if self.head.state_dict():
            self.head.load_state(load_file(folder / HEAD_FILE))
        self.rows = RowTokenizer(schema, AutoTokenizer.from_pretrained(folder), details["max_length"])
        network = self.head.auto_class.from_pretrained(folder).requires_grad_(False)
        self.forward = fastest_forward(network, self.rows.probe())(network, torch.float32)

    @torch.no_grad()
    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        answers = []
        for start in range(0, len(examples), BATCH_ROWS):
            batch = examples[start : start + BATCH_ROWS]
            rows = self.rows(batch)
            answers += self.head.answers(self.forward(rows), batch, rows)
        return answers


load = ExportedEncoder
