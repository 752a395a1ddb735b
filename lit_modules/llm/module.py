"""The LightningModule behind `lora`, `zero-shot` and `few-shot`."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from datamodules.examples import Example
from datamodules.task import Task
from lit_modules.engine.encode import Encoded
from lit_modules.engine.generate import generate
from lit_modules.engine.grammar import Cursor, Trie
from lit_modules.engine.score import answer_losses
from lit_modules.engine.tree import Tokens
from lit_modules.engine.writer import Writer
from lit_modules.learner import Learner, token_weights
from lit_modules.llm.backbone import Backbone
from lit_modules.pretrained import Pretrained
from lit_modules.system import Answer


class LanguageModel(Learner):
    def prepare(self, pretrained: Pretrained) -> None:
        self.backbone = Backbone(pretrained, self.settings)
        self.encoder, self.runner = self.backbone.encoder, self.backbone.runner

    def start_learning(self) -> None:
        self.backbone.new_adapter()
        self.adapter = nn.ParameterList(weight for weight in self.backbone.model.parameters() if weight.requires_grad)

    def save(self, folder: Path) -> None:
        self.backbone.adapted.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)

    def restore(self, folder: Path) -> None:
        self.backbone.load_adapter(folder)

    def train(self, mode: bool = True) -> Self:
        self.backbone.model.train(mode)
        return super().train(mode)

    def on_predict_start(self) -> None:
        self.backbone.fold()

    def limit(self, task: Task, example: Example) -> int:
        """The most tokens that an answer may take. The longest legal answer always fits."""
        longest = task.format.longest(example.fields, lambda *next_: max(map(len, self.encoder.pieces(*next_))))
        return max(longest + 1, task.settings.max_new_tokens)

    def encode(self, task: Task, examples: Sequence[Example]) -> tuple[list[Encoded], list[int]]:
        limits = [self.limit(task, example) for example in examples]
        prompts = [task.prompt(example) for example in examples]
        return self.encoder.prompts(prompts, limits, task.settings.text_tokens), limits

    def supervised(self, examples: Sequence[Example]) -> tuple[list[Tokens], list[Tokens]]:
        """Prompts and answers. An answer past the limit loses its end token, so it teaches no early stop."""
        prompts: list[Tokens] = []
        answers: list[Tokens] = []
        for name, group in groupby(examples, key=lambda example: example.task):
            task, own = self.tasks[name], list(group)
            encoded, limits = self.encode(task, own)
            prompts += [prompt.tokens for prompt in encoded]
            written = self.encoder.answers([task.answer(example) for example in own])
            answers += [[*tokens, self.encoder.end][:limit] for tokens, limit in zip(written, limits, strict=True)]
        return prompts, answers

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        prompts, answers = self.supervised(examples)
        return answer_losses(self.runner, prompts, answers, token_weights(examples, list(map(len, answers))))

    def _writer(self, task: Task, example: Example, prompt: Tokens, limit: int) -> Writer:
        def trie_after(written: tuple[str, ...]) -> Trie:
            return self.encoder.trie(task.format.continuations(example.fields, written), not written)

        options = self.encoder.pieces(task.format.options(example.fields), True)
        cursor = Cursor.start(trie_after) if task.format.constrains and not options else None
        return Writer(prompt, limit, self.encoder.is_over, options, cursor)

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        prompts, limits = self.encode(task, examples)
        writers = [
            self._writer(task, example, prompt.tokens, limit)
            for example, prompt, limit in zip(examples, prompts, limits, strict=True)
        ]
        for _ in generate(self.runner, writers, self.encoder.closers):
            self.on_progress(1)
        twins = {writer: writer.held_to_format() for writer in writers if writer.cursor}
        list(generate(self.runner, list(twins.values()), self.encoder.closers))

        free, constrained = [], []
        for example, prompt, writer in zip(examples, prompts, writers, strict=True):
            scores = dict(zip(task.format.options(example.fields), writer.scores, strict=True))
            shared: dict[str, Any] = {
                "prompt": prompt.text,
                "prompt_tokens": len(prompt.tokens),
                "prompt_cut": prompt.was_cut,
                "scores": scores or None,
            }
            output, size = self.encoder.output(writer.tokens), len(writer.tokens)
            free.append(Answer.parsed(task, example, output, output_tokens=size, hit_limit=not writer.ended, **shared))
            if scores:
                best = writer.scores.index(max(writer.scores))
                output, size = list(scores)[best], len(writer.options[best])
            elif (twin := twins.get(writer)) and twin.cursor:
                output, size = "".join(twin.cursor.written), len(twin.tokens)
            else:
                continue
            constrained.append(Answer.parsed(task, example, output, "constrained", output_tokens=size + 1, **shared))
        return free + constrained
