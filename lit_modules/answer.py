"""What a system says about one example."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, cast

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.samples import Sample

if TYPE_CHECKING:
    from datamodules.formats.items import ItemFormat
    from datamodules.task import Task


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
    def parsed(cls, task: "Task", example: Example, output: str, decoding: str = "free", **details: Any) -> "Answer":
        return cls(example, *task.format.parse(example.fields, output), decoding, output=output, **details)

    @classmethod
    def scored(cls, task: "Task", example: Example, scores: Sequence[float]) -> "Answer":
        """Makes the answer from a score per candidate."""
        items = cast("ItemFormat", task.format)
        if not all(map(math.isfinite, scores)):
            raise UserError(f"A candidate of {example.id} has no finite score. Lower learning_rate, or use float32.")
        by_id = dict(zip(example.fields["candidate_ids"], scores, strict=True))
        return cls(example, items.from_scores(example.fields, scores), scores=by_id)

    @classmethod
    def of(cls, sample: Sample) -> "Answer":
        """Gives a sample's answer without its decoding, and with any scores of items by their ids."""
        example = Example(sample["task"], sample["id"], sample["group"], sample["inputs"], [], sample["target"])
        values: dict[str, Any] = {field.name: sample.get(field.name) for field in fields(cls)}
        if sample["decoding"] and sample["scores"] and "candidate_ids" in example.fields:
            values["scores"] = dict(zip(example.fields["candidate_ids"], sample["scores"].values(), strict=True))
        values |= {"example": example, "decoding": None}
        return cls(**values)

    @property
    def confidence(self) -> float | None:
        """The answer's share of the probability of all legal ones. A grade is a mean of the options, and has none."""
        chosen = self.prediction[0] if isinstance(self.prediction, list) and self.prediction else self.prediction
        if not (self.valid and self.scores and chosen in self.scores):
            return None
        best = max(self.scores.values())
        return math.exp(self.scores[chosen] - best) / sum(math.exp(score - best) for score in self.scores.values())

    def sample(self, system: str) -> Sample:
        example = self.example
        details = {key: value for key, value in vars(self).items() if key != "example"}
        head = {"task": example.task, "system": system, "decoding": self.decoding, "id": example.id}
        return cast(
            Sample, {**head, "group": example.group, "inputs": example.fields, **details, "target": example.target}
        )
