"""What the fully fine-tuned baselines share."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.prompts import Parts, cut, joined, question
from datamodules.task import Task
from lit_modules.engine.encode import text_tokenizer, token_ends
from lit_modules.learner import Learner
from lit_modules.pretrained import Pretrained
from lit_modules.settings import FineTunedSettings


class FineTuned(Learner):
    """Every weight is trained, in float32, with bfloat16 activations where the hardware has them."""

    Settings: ClassVar[type[FineTunedSettings]] = FineTunedSettings
    settings: FineTunedSettings

    def load_network(self, pretrained: Pretrained, auto_class: Any, **options: Any) -> None:
        self.auto_class = auto_class
        self.tokenizer = pretrained.tokenizer(split_special_tokens=True)
        if self.tokenizer.pad_token_id is None:
            raise UserError(f"'{pretrained.name}' has no pad token, so it does not suit '{self.name}'. Change --model.")
        self.network = pretrained.load(auto_class, dtype=torch.float32, **options)
        positions = getattr(self.network.config, "max_position_embeddings", None)
        # RoBERTa spends two positions on padding.
        self.max_length = min(self.settings.max_length, positions - 2 if positions else self.settings.max_length)
        self._counter = text_tokenizer(self.tokenizer)

    def lines(self, task: Task, example: Example) -> tuple[str, bool]:
        """The prompt's input without its instruction, and whether it was cut."""
        parts = question(task.settings.prompt, example)
        ends = cache(partial(token_ends, self._counter, self.max_length))
        fixed = sum(len(ends(part.text)) for part in parts if not part.may_cut)
        budget = max(0, min(task.settings.text_tokens or self.max_length, self.max_length - fixed - 8))
        short: Parts = cut(parts, budget, ends)
        return joined(short), short != parts

    def batches(self, rows: Sequence[Sequence[int]], tokens: int) -> Iterator[list[int]]:
        """Numbers of rows of like length, which come to about `tokens` once padded."""
        order = sorted(self.shard(len(rows)), key=lambda number: -len(rows[number]))
        while order:
            count = max(1, tokens // len(rows[order[0]]))
            yield order[:count]
            order = order[count:]

    def padded(self, encoded: Any, batch: list[int]) -> dict[str, Tensor]:
        rows = {name: [values[number] for number in batch] for name, values in encoded.items()}
        return self.tokenizer.pad(rows, padding_side="right", return_tensors="pt").to(self.device)

    def sizes(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        return self.settings.engine.model_dump()

    def save(self, folder: Path) -> None:
        self.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def export(self, folder: Path) -> None:
        self.save(folder)

    def restore(self, folder: Path) -> None:
        self.network = Pretrained(str(folder), "", folder).load(self.auto_class, dtype=torch.float32)
