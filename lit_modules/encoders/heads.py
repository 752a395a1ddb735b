"""What an encoder's logits mean for each kind of answer: their loss, and the answers that they give."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from datamodules.examples import Example, Examples
from lit_modules.answer import Answer
from lit_modules.classic.crf import Crf
from lit_modules.classic.schema import Schema
from lit_modules.classic.spans import TagSpans, spans_of
from lit_modules.classic.tagger import LinearTagger
from lit_modules.classic.targets import GradeTargets, LabelTargets
from lit_modules.encoders.forward import Row

HEAD_FILE = "head.safetensors"
LINEAR_SHARE = 0.3
SPAN_THRESHOLD = 0.5
"""It is higher than the linear tagger's, since a fine-tuned encoder is too sure of itself."""


class Head(nn.Module):
    """Holds whatever is learnt that transformers' model has no place for."""

    auto_class: Any = AutoModelForSequenceClassification
    usage = (
        "This model reads no prompt and writes nothing. Load it with `{loader}`. Give its tokenizer {shown} as plain "
        "text, with `return_token_type_ids=True` if the model has token types, cut to {max_length} tokens."
    )
    names: Sequence[str]
    """What each logit stands for."""

    def start_learning(self, examples: Examples, seed: int) -> None:
        """Takes what it must know from the training examples."""

    def state(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        self.load_state_dict({name: torch.tensor(state[name]) for name in self.state_dict()})

    def loss(self, logits: Tensor, examples: Sequence[Example], rows: Sequence[Row]) -> Tensor:
        """Gives the sum over the lines of `logits`."""
        raise NotImplementedError

    def answers(self, logits: Tensor, examples: Sequence[Example], rows: Sequence[Row]) -> list[Answer]:
        raise NotImplementedError


class LabelHead(Head):
    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.targets = LabelTargets(schema)
        self.names = schema.labels

    def loss(self, logits: Tensor, examples: Sequence[Example], rows: Sequence[Row]) -> Tensor:
        true = torch.as_tensor(self.targets.numbers(examples), device=logits.device)
        return functional.cross_entropy(logits, true, reduction="sum")

    def answers(self, logits: Tensor, examples: Sequence[Example], rows: Sequence[Row]) -> list[Answer]:
        return self.targets.answers(examples, logits.cpu().numpy())


class GradeHead(Head):
    """Its one logit says where the grade lies between the lowest and the highest of training."""

    usage = f"{Head.usage} The grade is `lowest + spread * sigmoid(logit)`, by the numbers in `head.safetensors`."
    names = ("grade",)
    lowest: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.targets = GradeTargets()
        self.register_buffer("lowest", torch.tensor(0.0))
        self.register_buffer("spread", torch.tensor(1.0))

    def start_learning(self, examples: Examples, seed: int) -> None:
        grades = {example.target for example in examples}
        self.lowest.fill_(min(grades))
        self.spread.fill_(max(grades) - min(grades) or 1)

    def loss(self, logits: Tensor, examples: Sequence[Example], rows: Sequence[Row]) -> Tensor:
        shares = (logits.new_tensor(self.targets.numbers(examples)) - self.lowest) / self.spread
        return functional.binary_cross_entropy_with_logits(logits[:, 0], shares.clamp(0, 1), reduction="sum")

    def answers(self, logits: Tensor, examples: Sequence[Example], rows: Sequence[Row]) -> list[Answer]:
        return self.targets.answers(examples, (self.lowest + self.spread * logits.double().sigmoid()).cpu().numpy())


class SpanHead(Head):
    """The linear tagger has a say in its answers, since it sees letter case and remembers rare brands."""

    auto_class = AutoModelForTokenClassification
    usage = (
        "This model reads no prompt and writes nothing. Load it with `{loader}`. Give its tokenizer the words, each "
        "after a space, and any other fields as a second text. A word's scores are those of its first token. The "
        "scores below also rest on a CRF and a linear tagger, which are in `head.safetensors`. `predictor` "
        "uses them, and taking each word's best tag without them scores lower."
    )

    def __init__(self, schema: Schema, spans: TagSpans) -> None:
        super().__init__()
        self.spans = spans
        self.names = spans.tags
        self.crf = Crf(len(spans.kinds))
        self.linear = LinearTagger(schema, spans)

    def start_learning(self, examples: Examples, seed: int) -> None:
        self.linear.fit(examples, seed)

    def state(self) -> dict[str, np.ndarray]:
        return super().state() | self.linear.state()

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        super().load_state(state)
        self.linear.load_state(state)

    def loss(self, logits: Tensor, examples: Sequence[Example], rows: Sequence[Row]) -> Tensor:
        tags = [self.spans.tag_numbers(example, row.outputs) for example, row in zip(examples, rows, strict=True)]
        return self.crf.loss(logits, [row.outputs for row in rows], tags)

    def answers(self, logits: Tensor, examples: Sequence[Example], rows: Sequence[Row]) -> list[Answer]:
        emissions, linear_lengths = self.linear.emissions(examples)
        lengths = [row.outputs for row in rows]
        # The two read different numbers of a long text's words.
        parts = zip(emissions.split(linear_lengths), lengths, strict=True)
        emissions = torch.cat([functional.pad(part, (0, 0, 0, length - len(part))) for part, length in parts])
        blend = Crf(len(self.spans.kinds))
        blend.transitions.data = self.crf.transitions.cpu().lerp(self.linear.crf.transitions, LINEAR_SHARE)
        found = blend.decode(logits.cpu().lerp(emissions, LINEAR_SHARE), lengths, SPAN_THRESHOLD)
        return [self.spans.answer(example, spans) for example, spans in zip(examples, found, strict=True)]


def head_for(schema: Schema) -> Head:
    if spans := spans_of(schema):
        return SpanHead(schema, spans)
    return GradeHead() if schema.kind == "grade" else LabelHead(schema)
