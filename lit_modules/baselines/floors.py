"""Systems that need no model. One that scores below them has shown nothing."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.formats.tags import OUTSIDE
from datamodules.hashing import draw
from datamodules.task import Task
from lit_modules.system import Answer, System


class Floor(System):
    """Serves one task, and counts over its whole training split, whatever the training size."""

    needs_model = False

    @property
    def task(self) -> Task:
        return next(iter(self.tasks.values()))

    def guess(self, example: Example) -> Any:
        raise NotImplementedError

    def field(self, example: Example, name: str) -> Any:
        if name not in example.fields:
            raise UserError(f"The floor '{self.name}' needs the field '{name}'. Remove it from `floors`.")
        return example.fields[name]

    def judged(self, task: Task, example: Example) -> Answer:
        return Answer(example, self.guess(example))

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        return [self.judged(task, example) for example in examples]


class Majority(Floor):
    formats = ("label",)

    def prepare(self, pretrained: None) -> None:
        counts = self.task.pools["train"]["label"].value_counts()
        self.label = max(self.task.format.labels, key=lambda label: counts.get(label, 0))

    def guess(self, example: Example) -> str:
        return self.label


class RandomLabel(Floor):
    formats = ("label",)

    def guess(self, example: Example) -> str:
        labels = self.task.format.labels
        return labels[draw(f"floor/{example.id}", self.settings.seed) % len(labels)]


class FrequentTag(Floor):
    formats = ("tags",)

    def prepare(self, pretrained: None) -> None:
        counts = defaultdict[str, Counter[str]](Counter)
        for row in self.task.pools["train"].itertuples():
            for token, tag in zip(row.tokens, row.tags, strict=True):
                counts[token.lower()][tag] += 1
        self.tag_of = {token: tags.most_common(1)[0][0] for token, tags in counts.items()}

    def guess(self, example: Example) -> list[str]:
        return [self.tag_of.get(token.lower(), OUTSIDE) for token in example.fields["tokens"]]


class Lead(Floor):
    """The first sentence of each of the two most helpful reviews, which is about a verdict's length."""

    formats = ("text",)

    def guess(self, example: Example) -> str:
        return " ".join(
            re.split(r"(?<=[.!?]) ", review, maxsplit=1)[0] for review in self.field(example, "reviews")[:2]
        )


class CopyBullets(Floor):
    formats = ("text",)

    def guess(self, example: Example) -> str:
        return " ".join(self.field(example, "bullets"))


class CopyInput(Floor):
    formats = ("text",)

    def guess(self, example: Example) -> str:
        return " ".join(" ".join(own) if isinstance(own, list) else own for own in example.fields.values())
