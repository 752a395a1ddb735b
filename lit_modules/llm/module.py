"""The LightningModule behind `lora`, `zero-shot`, `few-shot` and the reranking strategies."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.hashing import digest
from datamodules.item_prompts import FROM_PHOTO, ItemFields
from datamodules.prompts import Prompt
from datamodules.settings import TaskSettings
from datamodules.task import Task
from datamodules.whole_catalogue import is_unlisted, with_target
from lit_modules.answer import Answer
from lit_modules.backends.server import Server
from lit_modules.engine import plain
from lit_modules.engine.encode import Encoded, PromptTokenizer
from lit_modules.engine.generate import generate
from lit_modules.engine.grammar import Cursor, Trie
from lit_modules.engine.repeats import RepeatBan
from lit_modules.engine.score import answer_losses
from lit_modules.engine.sequence import Sequence as TokenSequence
from lit_modules.engine.tree import Tokens
from lit_modules.features.summaries import ItemSteps, Summariser, needed_items, no_photos, shows_photos, wanted_fields
from lit_modules.hardware import device_of
from lit_modules.learner import Learner
from lit_modules.llm.backbone import Backbone
from lit_modules.objectives import token_weights
from lit_modules.pretrained import Pretrained
from lit_modules.recommenders.first_stage import FirstStage
from lit_modules.settings import EngineSettings, LanguageModelSettings, SystemSettings
from lit_modules.system import Progress

PHOTO_PROMPTS = 24
"""At most so many prompts have their photos' embeddings in memory at once."""


class LanguageModel(Learner):
    """Answers with the token engine and any adapter, or through a server if the setting `api` names one."""

    Settings: ClassVar[type[LanguageModelSettings]] = LanguageModelSettings
    settings: LanguageModelSettings
    ranks_catalogue = True
    extra_fields: ItemFields | None = None

    def __init__(self, name: str, settings: LanguageModelSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__(name, settings, tasks)
        self.server = Server(settings, lambda examples: self.on_progress(examples)) if settings.api else None
        self._first_stages: dict[str, FirstStage] = {}

    @classmethod
    def more_floors(cls, settings: SystemSettings, task: TaskSettings) -> list[str]:
        return ["boosted"] if task.has_items and task.candidates == "all" else []

    def first_stage(self, task: Task) -> FirstStage:
        if task.name not in self._first_stages:
            self._first_stages[task.name] = FirstStage(task, self.settings)
        return self._first_stages[task.name]

    def shortlisted(self, task: Task, examples: Sequence[Example]) -> list[Example]:
        """Gives each question about the whole catalogue the best items by `boosted` as its candidates."""
        return list(self.first_stage(task).for_prompts(examples) if any(map(is_unlisted, examples)) else examples)

    def check(self) -> None:
        super().check()
        for task in self.tasks.values():
            if self.settings.learns and shows_photos(task):
                raise UserError(f"'{self.name}' cannot learn from {{photo}}. Use {{summary}} in the prompt instead.")
            if any(FROM_PHOTO & fields for fields in wanted_fields(task).values()) and not task.catalogue.photos:
                raise no_photos(task, self.name)

    def inputs(self) -> dict[str, Any]:
        photos = {}
        summarised = False
        for name, task in self.tasks.items():
            needed = needed_items(task, chain(task.train, task.validation, task.test))
            summarised |= bool(needed.keys() - {"photo"})
            if pictured := sorted({item for field in FROM_PHOTO for item in needed.get(field, ())}):
                photos[name] = task.catalogue.photos.contents(pictured)
        summariser = digest(Summariser(self.settings, LanguageModel).identity) if summarised else None
        return {"photos_hash": photos, "summariser_hash": summariser}

    def plan(self) -> str:
        return self.server.plan(self.tasks.values()) if self.server else ""

    def describe_items(
        self, task: Task, examples: Iterable[Example], progress: Progress | None = None, must_have_photos: bool = True
    ) -> float:
        if wanted_fields(task).get("candidate") and task.settings.candidates == "all":
            examples = self.shortlisted(task, list(examples))
        return ItemSteps(self.settings, LanguageModel, progress).describe(task, examples, must_have_photos)

    def stage_hyperparameters(self) -> list[dict[str, Any]]:
        """The weights also rest on the summaries of the items that training shows."""
        (hyperparameters,) = super().stage_hyperparameters()
        for name, task in self.tasks.items():
            shown = chain(task.train, task.validation if self.chooses_on_validation else ())
            if needed := needed_items(task, shown):
                texts = {field: [task.catalogue.texts[field].get(item) for item in needed[field]] for field in needed}
                hyperparameters[f"summaries/{name}"] = digest(texts)
                hyperparameters["summaries"] = self.settings.summaries.model_dump(exclude={"api"})
                hyperparameters["split_photos"] = self.settings.split_photos
        return [hyperparameters]

    def prepare(self, pretrained: Pretrained) -> None:
        if self.server:
            return
        for_photos = not self.tasks or any(map(shows_photos, self.tasks.values()))  # A summariser has no tasks.
        self.backbone = Backbone(pretrained, self.settings, for_photos)
        self.runner = self.backbone.runner

    @property
    def tokenizer(self) -> PromptTokenizer:
        """An adapter may bring its own."""
        return self.backbone.tokenizer

    def sizes(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        if self.server:
            return {}
        if earlier:
            self.backbone.engine = EngineSettings(**{key: earlier[key] for key in EngineSettings.model_fields})
        self.runner.settings = self.backbone.engine
        return self.backbone.engine.model_dump() | self.runner.path(self.tokenizer.max_length)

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
        if self.server:
            return super().train(mode)
        self.backbone.model.train(mode)
        # With sharded weights, each process must make the same number of passes in a step: one.
        one_pass = {"pack_tokens": 2**31} if mode and self.backbone.sharded else {}
        self.runner.settings = self.backbone.engine.model_copy(update=one_pass)
        return super().train(mode)

    def optimize_for_inference(self) -> None:
        if not self.server:
            self.to(device_of(self.settings))  # A Trainer leaves the adapter on the CPU, away from its base.
            self.eval().backbone.for_prediction()

    def limit(self, task: Task, example: Example) -> int:
        """The most tokens that an answer may take. The longest legal answer always fits."""
        longest = task.format.longest(example.fields, self.tokenizer.longest_piece)
        return max(longest + 1, task.settings.max_new_tokens)

    def encode(self, task: Task, examples: Sequence[Example]) -> tuple[list[Encoded], list[int]]:
        limits = [self.limit(task, example) for example in examples]
        return self.encoded(task, [task.prompt(example, self.extra_fields) for example in examples], limits), limits

    def encoded(self, task: Task | None, prompts: Sequence[Prompt], limits: Sequence[int]) -> list[Encoded]:
        budgets = (task.settings.text_tokens, task.settings.field_tokens) if task else (None, None)
        if not any(map(_has_photos, prompts)):
            return self.tokenizer.prompts(prompts, limits, *budgets)
        self.backbone.vision.clear()
        fitted = list(map(self.backbone.vision.fitted, prompts, limits))
        return [
            encoded._replace(was_cut=encoded.was_cut or short != whole)
            for encoded, short, whole in zip(
                self.tokenizer.prompts(fitted, limits, *budgets), fitted, prompts, strict=True
            )
        ]

    def _write(self, sequences: dict[TokenSequence, Encoded]) -> Iterator[TokenSequence]:
        apart = [
            sequence
            for sequence, prompt in sequences.items()
            if _has_photos(prompt.prompt) and not self.backbone.vision.flat
        ]
        for sequence in apart:
            if not sequence.done:
                plain.write(self.runner, [sequence], self.backbone.vision.whole_inputs(sequences[sequence].prompt), [0])
            yield sequence
        yield from generate(
            self.runner, [sequence for sequence in sequences if sequence not in apart], self.tokenizer.stop_token_ids
        )

    def reply(self, prompts: Sequence[Prompt], limit: int, task: Task | None = None, opening: str = "") -> list[str]:
        """Free text that goes on from `opening`, whatever the task's format."""
        if self.server:
            return self.server.reply(prompts, limit)
        encoded = self.encoded(task, prompts, [limit] * len(prompts))
        start = self.tokenizer.answers([opening])[0] * bool(opening)
        sequences = {
            TokenSequence(prompt.tokens, limit, self.tokenizer.is_over, tokens=list(start)): prompt
            for prompt in encoded
        }
        list(self._write(sequences))
        return [self.tokenizer.output(sequence.tokens).strip() for sequence in sequences]

    def asked_about(self, example: Example, item: str) -> tuple[Example, str]:
        """The question that led to choosing `item`, and the model's own words for that choice."""
        return example, self.tasks[example.task].format.render(example.fields, item)

    def supervised(self, examples: Sequence[Example]) -> tuple[list[Tokens], list[Tokens]]:
        """Prompts and answers. An answer past the limit loses its end token, so it teaches no early stop."""
        prompts: list[Tokens] = []
        answers: list[Tokens] = []
        for name, group in groupby(examples, key=lambda example: example.task):
            task = self.tasks[name]
            rows = list(group)
            if any(map(is_unlisted, rows)):
                rows = [with_target(task.catalogue, example) for example in self.shortlisted(task, rows)]
            encoded, limits = self.encode(task, rows)
            prompts += [prompt.tokens for prompt in encoded]
            written = self.tokenizer.answers([task.answer(example) for example in rows])
            answers += [[*tokens, self.tokenizer.end][:limit] for tokens, limit in zip(written, limits, strict=True)]
        return prompts, answers

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        prompts, answers = self.supervised(examples)
        weights = token_weights(examples, [len(answer) for answer in answers])
        shard, counts = self.share_of(len(examples))
        prompts, answers = ([rows[number] for number in shard] for rows in (prompts, answers))
        return answer_losses(self.runner, prompts, answers, [weights[number] * counts for number in shard])

    def share_of(self, count: int) -> tuple[Sequence[int], bool]:
        """This process's examples, and whether they count. With none of its own, it still takes part in the pass."""
        shard = self.shard(count)
        return shard or [0], bool(shard)

    def configure_model(self) -> None:
        if self.settings.strategy == "fsdp" and self.device_mesh:
            self.backbone.shard(self.device_mesh["data_parallel"])

    def _sequence(self, task: Task, example: Example, prompt: Tokens, limit: int) -> TokenSequence:
        def trie_after(written: tuple[str, ...]) -> Trie:
            return self.tokenizer.trie(task.format.continuations(example.fields, written), not written)

        options = self.tokenizer.pieces(task.format.options(example.fields), True)
        cursor = Cursor.start(trie_after) if task.format.constrains and not options else None
        size = None if task.format.constrains else task.settings.no_repeat
        no_repeat = RepeatBan(size, self.tokenizer.begins_word, self.tokenizer.spellings) if size else None
        return TokenSequence(prompt, limit, self.tokenizer.is_over, options, cursor, no_repeat=no_repeat)

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        examples = self.shortlisted(task, examples)
        if self.server:
            return self.server.answer(task, examples)
        size = PHOTO_PROMPTS if shows_photos(task) else len(examples)
        parts = [self._answers(task, examples[start : start + size]) for start in range(0, len(examples), size)]
        return [answer for decoding in zip(*parts, strict=True) for answers in decoding for answer in answers]

    def _answers(self, task: Task, examples: Sequence[Example]) -> tuple[list[Answer], list[Answer]]:
        prompts, limits = self.encode(task, examples)
        sequences = [
            self._sequence(task, example, prompt.tokens, limit)
            for example, prompt, limit in zip(examples, prompts, limits, strict=True)
        ]
        prompt_of = dict(zip(sequences, prompts, strict=True))
        for _ in self._write(prompt_of):
            self.on_progress(1)
        copies = {
            sequence: sequence.constrained_copy()
            for sequence in sequences
            if sequence.cursor and self.settings.constrained
        }
        list(self._write({copy: prompt_of[sequence] for sequence, copy in copies.items()}))

        free = []
        constrained = []
        for example, prompt, sequence in zip(examples, prompts, sequences, strict=True):
            scores = dict(zip(task.format.options(example.fields), sequence.scores, strict=False))
            shared: dict[str, Any] = {
                "prompt": prompt.text,
                "prompt_tokens": len(prompt.tokens),
                "prompt_cut": prompt.was_cut,
                "scores": scores or None,
            }
            output = self.tokenizer.output(sequence.tokens)
            size = len(sequence.tokens)
            free.append(
                Answer.parsed(task, example, output, output_tokens=size, hit_limit=not sequence.ended, **shared)
            )
            if scores:
                best = sequence.scores.index(max(sequence.scores))
                output = list(scores)[best]
                size = len(sequence.options[best])
            elif (copy := copies.get(sequence)) and copy.cursor:
                output = "".join(copy.cursor.written)
                size = len(copy.tokens)
            else:
                continue
            constrained.append(Answer.parsed(task, example, output, "constrained", output_tokens=size + 1, **shared))
        return free, constrained if self.settings.constrained else []


class Reranker(LanguageModel):
    """Its prompts ask for a ranking, so it suits no other task."""

    formats = ("ranking",)
    learns = False


def _has_photos(prompt: Prompt) -> bool:
    return any(slot.kind == "photo" for slot in prompt.slots())
