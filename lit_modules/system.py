"""A system is a LightningModule that answers examples."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from lightning import LightningModule

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.formats.items import ItemFormat
from datamodules.module import Step
from datamodules.settings import TaskSettings
from datamodules.task import Task
from lit_modules.settings import SystemSettings

Sample = dict[str, Any]
"""A line of `samples.jsonl`."""


@dataclass
class Answer:
    example: Example
    prediction: Any
    valid: bool = True
    decoding: str | None = None
    prompt: str | None = None
    output: str | None = None
    scores: dict[str, float] | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    prompt_cut: bool = False
    hit_limit: bool = False

    @classmethod
    def parsed(cls, task: Task, example: Example, output: str, decoding: str = "free", **details: Any) -> "Answer":
        return cls(example, *task.format.parse(example.fields, output), decoding, output=output, **details)

    @classmethod
    def scored(cls, task: Task, example: Example, scores: Sequence[float]) -> "Answer":
        """From a score per candidate."""
        assert isinstance(task.format, ItemFormat)
        if not all(map(math.isfinite, scores)):
            raise UserError(f"A candidate of {example.id} has no finite score. Lower learning_rate, or use float32.")
        by_id = dict(zip(example.fields["candidate_ids"], scores, strict=True))
        return cls(example, task.format.from_scores(example.fields, scores), scores=by_id)

    def sample(self, system: str) -> Sample:
        example, details = self.example, {key: value for key, value in vars(self).items() if key != "example"}
        head = {"task": example.task, "system": system, "decoding": self.decoding, "id": example.id}
        return {**head, "group": example.group, "inputs": example.fields, **details, "target": example.target}


class System(LightningModule):
    formats: ClassVar[tuple[str, ...]] = ("label", "tags", "text", "choice", "ranking")
    needs_model: ClassVar[bool] = True
    """Whether `model` names weights to load."""
    learns_from: ClassVar[str] = "train"

    def __init__(self, name: str, settings: SystemSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__()
        self.name, self.settings, self.tasks = name, settings, tasks
        self.on_progress: Callable[[int], None] = lambda examples: None
        for task in tasks.values():
            self.check_format(name, task.name, task.settings)

    @classmethod
    def check_format(cls, name: str, task: str, settings: TaskSettings) -> None:
        if settings.format.kind not in cls.formats:
            raise UserError(
                f"'{name}' gives answers of the kind {' or '.join(cls.formats)}, and {task} needs "
                f"{settings.format.kind}. Choose another method: `lightning tasks` lists them."
            )

    @staticmethod
    def preview(task: Task, example: Example) -> str:
        return f"{task.prompt(example).plain_text()} {task.answer(example)}"

    def only_task(self) -> Task:
        if len(self.tasks) > 1:
            raise UserError(f"'{self.name}' learns one task at a time. Run it once for each task.")
        return next(iter(self.tasks.values()))

    def check(self) -> None:
        """Refuse what cannot work, such as a wrong field in the prompt, before any model loads."""
        for task in self.tasks.values():
            task.prompt(task.test.take([0])[0])

    def prepare(self, pretrained: Any) -> None:
        """Load what is needed to answer. `pretrained` is None unless `needs_model`."""

    def sizes(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """The pack and batch sizes in use. Those of an `earlier` part of the run are taken on."""
        return self.settings.engine.model_dump()

    def plan(self) -> str:
        """What answering would cost, for --dry-run."""
        return ""

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        """An answer per example and decoding, the headline decoding first."""
        raise NotImplementedError

    def predict_step(self, step: Step, index: int = 0) -> list[Sample]:
        task = self.tasks[step.examples[0].task]
        answers = self.answer(task, step.examples)
        free = answers[: len(step.examples)]
        held = [_kept_if_valid(task, *pair) for pair in zip(free, answers[len(free) :], strict=False)]
        return [answer.sample(self.name) for answer in [*free, *held]]


def _kept_if_valid(task: Task, free: Answer, constrained: Answer) -> Answer:
    """Constraints mend only an invalid answer, so their score is that of what `predict` gives."""
    if not free.valid:
        return constrained
    prediction = task.format.completed(free.prediction, constrained.prediction)
    return (
        constrained
        if prediction == constrained.prediction
        else replace(constrained, prediction=prediction, output=free.output)
    )
