"""An encoder-decoder, fine-tuned to write the target."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, GenerationConfig

from datamodules.examples import Example
from datamodules.task import Task
from lit_modules.answer import Answer
from lit_modules.baselines.finetuned import FineTuned
from lit_modules.engine.repeats import LONG_RUN
from lit_modules.hardware import mixed_precision
from lit_modules.objectives import token_weights
from lit_modules.pretrained import Pretrained

IGNORED = -100
GENERATION_PACKS = 8
"""Generation keeps no activations, so its batches can be this many times larger."""


class Seq2Seq(FineTuned):
    formats = ("text",)

    def prepare(self, pretrained: Pretrained) -> None:
        self.load_network(pretrained, AutoModelForSeq2SeqLM)

    def _encode(self, examples: Sequence[Example]) -> tuple[Any, list[tuple[str, bool]]]:
        texts = [self.lines(self.tasks[example.task], example) for example in examples]
        options = {"truncation": True, "max_length": self.max_length, "return_token_type_ids": False}
        return self.tokenizer([text for text, _ in texts], **options), texts

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        encoded, _ = self._encode(examples)
        written = self.tokenizer(text_target=[example.target for example in examples])["input_ids"]
        answers = [
            tokens[: self.tasks[example.task].settings.max_new_tokens]
            for example, tokens in zip(examples, written, strict=True)
        ]
        weights = token_weights(examples, list(map(len, answers)))
        for batch in self.batches(encoded["input_ids"], self.settings.engine.pack_tokens):
            rows = [torch.tensor(answers[number]) for number in batch]
            targets = pad_sequence(rows, batch_first=True, padding_value=IGNORED).to(self.device)
            shifted = self.network.prepare_decoder_input_ids_from_labels(labels=targets)
            with mixed_precision(self.settings):
                logits = self.network(**self.padded(encoded, batch), decoder_input_ids=shifted, use_cache=False).logits
            losses = functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
            yield losses.view(targets.shape).sum(-1) @ losses.new_tensor([weights[number] for number in batch])

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        encoded, texts = self._encode(examples)
        stock = self.network.generation_config
        end = self.tokenizer.eos_token_id
        # The model's own settings may sample, search beams or forbid repeats.
        self.network.generation_config = GenerationConfig(
            decoder_start_token_id=stock.decoder_start_token_id,
            eos_token_id=end,
            pad_token_id=stock.pad_token_id,
            no_repeat_ngram_size=LONG_RUN * (task.settings.no_repeat or 0),  # A shorter ban would alter numbers.
        )
        answers = {}
        for batch in self.batches(encoded["input_ids"], GENERATION_PACKS * self.settings.engine.pack_tokens):
            with mixed_precision(self.settings):
                rows = self.network.generate(**self.padded(encoded, batch), max_new_tokens=task.settings.max_new_tokens)
            for number, tokens in zip(batch, rows[:, 1:].tolist(), strict=True):
                answers[number] = Answer.parsed(
                    task,
                    examples[number],
                    self.tokenizer.decode(tokens, skip_special_tokens=True),
                    prompt=texts[number][0],
                    prompt_cut=texts[number][1],
                    prompt_tokens=len(encoded["input_ids"][number]),
                    output_tokens=tokens.index(end) + 1 if end in tokens else len(tokens),
                    hit_limit=end not in tokens,
                )
            self.on_progress(len(batch))
        return [answers[number] for number in range(len(examples))]
