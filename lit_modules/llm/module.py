"""The LightningModule behind `lora`, `zero-shot`, `few-shot` and the reranking strategies."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.item_prompts import Dress
from datamodules.prompts import Prompt
from datamodules.task import Task
from lit_modules.engine import plain
from lit_modules.engine.encode import Encoded, Encoder
from lit_modules.engine.generate import generate
from lit_modules.engine.grammar import Cursor, Trie
from lit_modules.engine.score import answer_losses
from lit_modules.engine.tree import Tokens
from lit_modules.engine.writer import Writer
from lit_modules.features.summaries import shows_photos
from lit_modules.learner import Learner, token_weights
from lit_modules.llm.backbone import Backbone
from lit_modules.pretrained import Pretrained
from lit_modules.settings import EngineSettings
from lit_modules.system import Answer

PHOTO_PROMPTS = 24
"""At most so many prompts have their photos' embeddings in memory at once."""


class LanguageModel(Learner):
    dress: Dress | None = None

    def check(self) -> None:
        super().check()
        for task in self.tasks.values():
            if self.settings.learns and shows_photos(task):
                raise UserError(f"'{self.name}' cannot learn from {{photo}}. Use {{summary}} in the prompt instead.")

    def prepare(self, pretrained: Pretrained) -> None:
        for_photos = not self.tasks or any(map(shows_photos, self.tasks.values()))  # A summariser has no tasks.
        self.backbone = Backbone(pretrained, self.settings, for_photos)
        self.runner = self.backbone.runner

    @property
    def encoder(self) -> Encoder:
        """An adapter may bring its own."""
        return self.backbone.encoder

    def sizes(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        if earlier:
            self.backbone.engine = EngineSettings(**{key: earlier[key] for key in EngineSettings.model_fields})
        self.runner.settings = self.backbone.engine
        return self.backbone.engine.model_dump() | self.runner.path(self.encoder.max_length)

    def start_learning(self) -> None:
        self.backbone.new_adapter()
        self.adapter = nn.ParameterList(weight for weight in self.backbone.model.parameters() if weight.requires_grad)

    def save(self, folder: Path) -> None:
        if self.backbone.adapted:
            self.backbone.save_adapter(folder)
        self.backbone.save_prompting(folder)

    def export(self, folder: Path) -> None:
        self.backbone.export(folder)

    def restore(self, folder: Path) -> None:
        self.backbone.load_adapter(folder)
        self.backbone.restore_prompting(folder)

    def train(self, mode: bool = True) -> Self:
        self.backbone.model.train(mode)
        # With sharded weights, each process must make the same number of passes in a step: one.
        one_pass = {"pack_tokens": 2**31} if mode and self.backbone.sharded else {}
        self.runner.settings = self.backbone.engine.model_copy(update=one_pass)
        return super().train(mode)

    def on_predict_start(self) -> None:
        self.backbone.for_prediction()

    def limit(self, task: Task, example: Example) -> int:
        """The most tokens that an answer may take. The longest legal answer always fits."""
        longest = task.format.longest(example.fields, lambda *next_: max(map(len, self.encoder.pieces(*next_))))
        return max(longest + 1, task.settings.max_new_tokens)

    def encode(self, task: Task, examples: Sequence[Example]) -> tuple[list[Encoded], list[int]]:
        limits = [self.limit(task, example) for example in examples]
        return self.encoded(task, [task.prompt(example, self.dress) for example in examples], limits), limits

    def encoded(self, task: Task | None, prompts: Sequence[Prompt], limits: Sequence[int]) -> list[Encoded]:
        budgets = (task.settings.text_tokens, task.settings.field_tokens) if task else (None, None)
        if not any(map(_has_photos, prompts)):
            return self.encoder.prompts(prompts, limits, *budgets)
        self.backbone.vision.clear()
        fitted = list(map(self.backbone.vision.fitted, prompts, limits))
        return [
            own._replace(was_cut=own.was_cut or short != whole)
            for own, short, whole in zip(self.encoder.prompts(fitted, limits, *budgets), fitted, prompts, strict=True)
        ]

    def _write(self, writers: dict[Writer, Encoded]) -> Iterator[Writer]:
        apart = [own for own, prompt in writers.items() if _has_photos(prompt.prompt) and not self.backbone.vision.flat]
        for writer in apart:
            if not writer.done:
                plain.write(self.runner, [writer], self.backbone.vision.whole_inputs(writers[writer].prompt), [0])
            yield writer
        yield from generate(self.runner, [own for own in writers if own not in apart], self.encoder.closers)

    def reply(self, prompts: Sequence[Prompt], limit: int, task: Task | None = None, opening: str = "") -> list[str]:
        """Free text that goes on from `opening`, whatever the task's format."""
        encoded, start = (
            self.encoded(task, prompts, [limit] * len(prompts)),
            self.encoder.answers([opening])[0] * bool(opening),
        )
        writers = {Writer(prompt.tokens, limit, self.encoder.is_over, tokens=list(start)): prompt for prompt in encoded}
        list(self._write(writers))
        return [self.encoder.output(writer.tokens).strip() for writer in writers]

    def asked_about(self, example: Example, item: str) -> tuple[Example, str]:
        """The question that led to choosing `item`, and the model's own words for that choice."""
        return example, self.tasks[example.task].format.render(example.fields, item)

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
        weights, (mine, counts) = token_weights(examples, list(map(len, answers))), self.share_of(len(examples))
        prompts, answers = ([rows[number] for number in mine] for rows in (prompts, answers))
        return answer_losses(self.runner, prompts, answers, [weights[number] * counts for number in mine])

    def share_of(self, count: int) -> tuple[Sequence[int], bool]:
        """This process's examples, and whether they count. With none of its own, it still takes part in the pass."""
        mine = self.shard(count)
        return mine or [0], bool(mine)

    def configure_model(self) -> None:
        if self.settings.strategy == "fsdp" and self.device_mesh:
            self.backbone.shard(self.device_mesh["data_parallel"])

    def _writer(self, task: Task, example: Example, prompt: Tokens, limit: int) -> Writer:
        def trie_after(written: tuple[str, ...]) -> Trie:
            return self.encoder.trie(task.format.continuations(example.fields, written), not written)

        options = self.encoder.pieces(task.format.options(example.fields), True)
        cursor = Cursor.start(trie_after) if task.format.constrains and not options else None
        return Writer(prompt, limit, self.encoder.is_over, options, cursor)

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        size = PHOTO_PROMPTS if shows_photos(task) else len(examples)
        parts = [self._answers(task, examples[start : start + size]) for start in range(0, len(examples), size)]
        return [answer for decoding in zip(*parts, strict=True) for answers in decoding for answer in answers]

    def _answers(self, task: Task, examples: Sequence[Example]) -> tuple[list[Answer], list[Answer]]:
        prompts, limits = self.encode(task, examples)
        writers = [
            self._writer(task, example, prompt.tokens, limit)
            for example, prompt, limit in zip(examples, prompts, limits, strict=True)
        ]
        prompt_of = dict(zip(writers, prompts, strict=True))
        for _ in self._write(prompt_of):
            self.on_progress(1)
        twins = {writer: writer.held_to_format() for writer in writers if writer.cursor and self.settings.constrained}
        list(self._write({twin: prompt_of[writer] for writer, twin in twins.items()}))

        free, constrained = [], []
        for example, prompt, writer in zip(examples, prompts, writers, strict=True):
            scores = dict(zip(task.format.options(example.fields), writer.scores, strict=False))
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
        return free, constrained * self.settings.constrained


def _has_photos(prompt: Prompt) -> bool:
    return any(slot.kind == "photo" for slot in prompt.slots())
