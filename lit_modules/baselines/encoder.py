"""An encoder with a classification head: a label per example, or a tag per word."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from datamodules.examples import Example
from datamodules.formats.tags import OUTSIDE, Tags
from datamodules.task import Task
from lit_modules.answer import Answer
from lit_modules.baselines.finetuned import FineTuned
from lit_modules.hardware import mixed_precision
from lit_modules.pretrained import Pretrained
from lit_modules.settings import ClassifierSettings


class Classifier(FineTuned):
    Settings = ClassifierSettings
    formats = ("label", "tags")

    def prepare(self, pretrained: Pretrained) -> None:
        self.task = self.only_task()
        self.tags_words = isinstance(self.task.format, Tags)
        self.classes = getattr(self.task.format, "tags", self.task.format.labels)
        self.load_network(
            pretrained,
            AutoModelForTokenClassification if self.tags_words else AutoModelForSequenceClassification,
            id2label=dict(enumerate(self.classes)),
            label2id={name: number for number, name in enumerate(self.classes)},
            ignore_mismatched_sizes=True,  # A model tuned for other classes gets a new head.
        )

    def _encode(self, examples: Sequence[Example]) -> tuple[Any, list[dict[int, int]], list[tuple[str, bool]]]:
        """The inputs, the position of each word's first token, and each text with whether it was cut."""
        options = {"truncation": True, "max_length": self.max_length}
        if not self.tags_words:
            texts = [self.lines(self.task, example) for example in examples]
            pairs = [tuple(text.partition("\n")[::2]) for text, _ in texts]
            return self.tokenizer(pairs, **options), [], texts
        # Byte-level tokenizers know a word by the space before it.
        words = [[f" {token}" for token in example.fields["tokens"]] for example in examples]
        encoded = self.tokenizer(words, is_split_into_words=True, **options)
        firsts = [
            {word: place for place, word in reversed(list(enumerate(encoded.word_ids(row)))) if word is not None}
            for row in range(len(words))
        ]
        return (
            encoded,
            firsts,
            [("".join(pieces).strip(), bool(encoded[row].overflowing)) for row, pieces in enumerate(words)],
        )

    def _logits(self, encoded: Any) -> Iterator[tuple[list[int], Tensor]]:
        for batch in self.batches(encoded["input_ids"], self.settings.engine.pack_tokens):
            with mixed_precision(self.settings):
                logits = self.network(**self.padded(encoded, batch)).logits
            yield batch, logits.float()

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        encoded, firsts, _ = self._encode(examples)
        for batch, logits in self._logits(encoded):
            if self.tags_words:
                words = [(row, *pair) for row, number in enumerate(batch) for pair in firsts[number].items()]
                logits = logits[[row for row, _, _ in words], [place for _, _, place in words]]
                names = [examples[batch[row]].target[word] for row, word, _ in words]
            else:
                names = [examples[number].target for number in batch]
            targets = logits.new_tensor([self.classes.index(name) for name in names]).long()
            yield functional.cross_entropy(logits, targets, reduction="sum") / (sum(map(len, firsts)) or len(examples))

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        encoded, firsts, texts = self._encode(examples)
        answers = {}
        for batch, logits in self._logits(encoded):
            for number, best, scores in zip(batch, logits.argmax(-1).tolist(), logits.log_softmax(-1), strict=True):
                answer = answers[number] = Answer(
                    examples[number], None, prompt_tokens=len(encoded["input_ids"][number])
                )
                answer.prompt, answer.prompt_cut = texts[number]
                if self.tags_words:
                    tags = {word: self.classes[best[place]] for word, place in firsts[number].items()}
                    answer.prediction = [
                        tags.get(word, OUTSIDE) for word in range(len(answer.example.fields["tokens"]))
                    ]
                else:
                    answer.prediction = self.classes[best]
                    answer.scores = dict(zip(self.classes, scores.tolist(), strict=True))
            self.on_progress(len(batch))
        return [answers[number] for number in range(len(examples))]
