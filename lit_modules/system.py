"""A system is a LightningModule that answers examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from lightning import LightningModule

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.module import Step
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

    def sample(self, system: str) -> Sample:
        example, details = self.example, {key: value for key, value in vars(self).items() if key != "example"}
        head = {"task": example.task, "system": system, "decoding": self.decoding, "id": example.id}
        return {**head, "group": example.group, "inputs": example.fields, **details, "target": example.target}


class System(LightningModule):
    formats: ClassVar[tuple[str, ...]] = ("label", "tags", "text")
    needs_model: ClassVar[bool] = True
    """Whether `model` names weights to load."""

    def __init__(self, name: str, settings: SystemSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__()
        self.name, self.settings, self.tasks = name, settings, tasks
        self.on_progress: Callable[[int], None] = lambda examples: None
        for task in tasks.values():
            if task.settings.format.kind not in self.formats:
                raise UserError(
                    f"'{name}' gives answers of the kind {' or '.join(self.formats)}, and {task.name} needs "
                    f"{task.settings.format.kind}. Choose another method: `lightning tasks` lists them."
                )

    def prepare(self, pretrained: Any) -> None:
        """Load what is needed to answer. `pretrained` is None unless `needs_model`."""

    def plan(self) -> str:
        """What answering would cost, for --dry-run."""
        return ""

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        """An answer per example and decoding, the headline decoding first."""
        raise NotImplementedError

    def predict_step(self, step: Step, index: int = 0) -> list[Sample]:
        answers = self.answer(self.tasks[step.examples[0].task], step.examples)
        return [answer.sample(self.name) for answer in answers]
