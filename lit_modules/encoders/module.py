"""`encoder`: a small pretrained encoder, fine-tuned by a recipe that learns from a few thousand rows."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn

from datamodules.examples import Example
from datamodules.module import Step
from datamodules.task import Task
from lit_modules.answer import Answer
from lit_modules.baselines.finetuned import FineTuned
from lit_modules.classic.schema import Schema
from lit_modules.encoders.forward import Row, StockForward, fastest_forward
from lit_modules.encoders.heads import HEAD_FILE, head_for
from lit_modules.encoders.inputs import RowTokenizer
from lit_modules.encoders.recipes import open_settings
from lit_modules.encoders.settings import EncoderSettings
from lit_modules.hardware import dtype_of
from lit_modules.pretrained import Pretrained
from lit_modules.standalone.predictor import describe

TRANSITION_RATE = 2e-2
"""The rate of the CRF's transitions, which begin at 0 and must grow to several logits."""


class Pack(NamedTuple):
    """Examples that went through the encoder together."""

    numbers: list[int]
    examples: list[Example]
    rows: list[Row]
    logits: Tensor
    weight: float
    """Each output's share of the loss of all packs."""


class Encoder(FineTuned):
    """It trains without dropout and leaves the embeddings as they are, which is faster and scores no worse."""

    Settings = EncoderSettings
    settings: EncoderSettings
    formats = ("label", "grade", "tags", "attributes")
    _validation_packs: Sequence[Pack] = ()

    def __init__(self, name: str, settings: EncoderSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__(name, settings, tasks)
        self.schema = Schema.of(self.only_task().settings)
        self.head = head_for(self.schema)

    @classmethod
    def open_settings(cls, settings: Any, tasks: Mapping[str, Task]) -> dict[str, Any]:
        return open_settings(settings, next(iter(tasks.values())))

    def prepare(self, pretrained: Pretrained) -> None:
        self.load_network(
            pretrained,
            self.head.auto_class,
            id2label=dict(enumerate(self.head.names)),
            label2id={name: number for number, name in enumerate(self.head.names)},
            ignore_mismatched_sizes=True,  # A model tuned for other labels gets a new output layer.
        )
        self.rows = RowTokenizer(self.schema, self.tokenizer, self.max_length)
        self._adapt_network()

    def _adapt_network(self) -> None:
        base = self.network.base_model
        getattr(base, "embeddings", base.get_input_embeddings()).requires_grad_(False)
        for part in self.network.modules():
            if isinstance(part, nn.Dropout):
                part.p = 0
            elif isinstance(part, nn.ModuleList) and len(part) == self.network.config.num_hidden_layers:
                part[: int(len(part) * (self.settings.frozen_share or 0))].requires_grad_(False)
        self._forward_class = fastest_forward(self.network.eval(), self.rows.probe())

    def start_learning(self) -> None:
        self.head.start_learning(self.only_task().train, self.settings.seed)

    def parameter_groups(self) -> list[dict[str, Any]]:
        pretrained = set(self.network.base_model.parameters())
        weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        return [
            {"params": [weight for weight in weights if weight in pretrained]},
            {
                "params": [weight for weight in weights if weight not in pretrained],
                "lr": self.settings.head_learning_rate,
            },
            {"params": list(self.head.parameters()), "lr": TRANSITION_RATE},
        ]

    def _packs(self, examples: Sequence[Example]) -> Iterator[Pack]:
        rows = self.rows(examples)
        outputs = sum(row.outputs for row in rows)
        # On a GPU, a call to attention for each length would cost more than padding does.
        kind = self._forward_class if self.device.type == "cpu" else StockForward
        dtype = getattr(torch, dtype_of(self.settings))
        forward = None
        for numbers in self.batches([row.token_ids for row in rows], self.settings.engine.pack_tokens):
            # A backward pass frees the graph that leads from the weights to their fused copies.
            if forward is None or torch.is_grad_enabled():
                forward = kind(self.network, dtype)
            chosen = [rows[number] for number in numbers]
            yield Pack(numbers, [examples[number] for number in numbers], chosen, forward(chosen), 1 / outputs)

    def validation_step(self, step: Step, index: int) -> None:
        """One pass serves both the loss and the answers."""
        self._validation_packs = list(self._packs(step.examples)) if self.is_own_step(index) else []
        try:
            super().validation_step(step, index)
        finally:
            self._validation_packs = []

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        for pack in self._validation_packs or self._packs(examples):
            yield self.head.loss(pack.logits, pack.examples, pack.rows) * pack.weight

    @torch.no_grad()
    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        answers = {}
        for pack in self._validation_packs or self._packs(examples):
            found = self.head.answers(pack.logits, pack.examples, pack.rows)
            for number, row, answer in zip(pack.numbers, pack.rows, found, strict=True):
                answer.prompt = "\n".join(self.rows.segments(answer.example))
                answer.prompt_tokens = len(row.token_ids)
                answer.prompt_cut = row.cut
                answers[number] = answer
            self.on_progress(len(found))
        return [answers[number] for number in range(len(examples))]

    def export(self, folder: Path) -> None:
        super().export(folder)
        describe(folder, "encoder", self.schema, max_length=self.max_length)

    def loaders(self) -> set[str]:
        return {"encoder"}

    def usage(self) -> str:
        shown = " and ".join("; ".join(f"`{name}`" for name in names) for names in self.rows.segment_fields)
        return self.head.usage.format(shown=shown, loader=self.head.auto_class.__name__, max_length=self.max_length)

    def save(self, folder: Path) -> None:
        super().save(folder)
        if state := self.head.state():
            save_file(state, folder / HEAD_FILE)

    def restore(self, folder: Path) -> None:
        super().restore(folder)
        self._adapt_network()
        if self.head.state_dict():
            self.head.load_state(load_file(folder / HEAD_FILE))
