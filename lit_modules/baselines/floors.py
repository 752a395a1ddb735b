"""Systems that need no model. One that scores below them has shown nothing."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.files.cache import write_json
from datamodules.formats.tags import OUTSIDE
from datamodules.hashing import stable_hash
from datamodules.task import CONSTANT_ROWS, Task
from datamodules.text import flat_text, tokens
from lit_modules.answer import Answer
from lit_modules.settings import FloorSettings, SystemSettings
from lit_modules.system import System

RULE_USAGE = """## Use

This system is a rule, and has no model. {rule}

```python
import json

rule = json.load(open("model/rule.json", encoding="utf-8"))
```"""


class Floor(System):
    """Serves one task, and counts over its whole training split, whatever the training size."""

    Settings: ClassVar[type[SystemSettings]] = FloorSettings
    needs_model = False
    ranks_catalogue = True

    @property
    def task(self) -> Task:
        return next(iter(self.tasks.values()))

    def applies(self) -> bool:
        """Tells whether the data gives this floor anything to go on. If not, it is not shown."""
        return True

    def guess(self, example: Example) -> Any:
        raise NotImplementedError

    def field(self, example: Example, name: str) -> Any:
        if name not in example.fields:
            raise UserError(f"The floor '{self.name}' needs the field '{name}'. Remove it from `floors`.")
        return example.fields[name]

    def rule(self) -> dict[str, Any]:
        """Gives what it has counted, for an export. Its class's docstring says how that is used."""
        return {}

    def export(self, folder: Path) -> None:
        write_json(folder / "rule.json", self.rule())

    def usage(self) -> str:
        return RULE_USAGE.format(rule=inspect.getdoc(self))

    def judged(self, task: Task, example: Example) -> Answer:
        return Answer(example, self.guess(example))

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        return [self.judged(task, example) for example in examples]


class TrainedFloor(Floor):
    def applies(self) -> bool:
        return not self.task.pools["train"].empty


class CopyingFloor(Floor):
    formats = ("text",)

    def applies(self) -> bool:
        return any(map(self.guess, self.task.test))


class Majority(TrainedFloor):
    """Gives every example one answer: the most common label."""

    formats = ("label",)

    def prepare(self, pretrained: None) -> None:
        counts = self.task.pools["train"]["label"].value_counts()
        self.label = max(self.task.format.labels, key=lambda label: counts.get(label, 0))

    def rule(self) -> dict[str, Any]:
        return {"answer": self.label}

    def guess(self, example: Example) -> str:
        return self.label


class MajoritySet(TrainedFloor):
    """Gives every example one answer: the most common set of labels."""

    formats = ("labels",)

    def prepare(self, pretrained: None) -> None:
        counts = Counter(map(tuple, self.task.pools["train"]["labels"]))
        self.labels = list(max(sorted(counts), key=counts.__getitem__))

    def rule(self) -> dict[str, Any]:
        return {"answer": self.labels}

    def guess(self, example: Example) -> list[str]:
        return self.labels


class RandomLabel(Floor):
    formats = ("label",)

    def guess(self, example: Example) -> str:
        labels = self.task.format.labels
        return labels[stable_hash(f"floor/{self.task.chance_key(example)}", self.settings.seed) % len(labels)]


class FrequentTag(TrainedFloor):
    """Gives each word the tag that it most often had in lower case, and O if it is unknown."""

    formats = ("tags",)

    def prepare(self, pretrained: None) -> None:
        counts = defaultdict[str, Counter[str]](Counter)
        for row in self.task.pools["train"].itertuples():
            for token, tag in zip(row.tokens, row.tags, strict=True):
                counts[token.lower()][tag] += 1
        self.tag_of = {token: tags.most_common(1)[0][0] for token, tags in counts.items()}

    def rule(self) -> dict[str, Any]:
        return {"tags": self.tag_of}

    def guess(self, example: Example) -> list[str]:
        return [self.tag_of.get(token.lower(), OUTSIDE) for token in example.fields["tokens"]]


class Constant(TrainedFloor):
    """Gives every example one text: the training target with the best mean ROUGE-1 against the others."""

    formats = ("text",)

    def prepare(self, pretrained: None) -> None:
        from sklearn.feature_extraction.text import CountVectorizer

        texts = sorted(example.target for example in self.task.training_sample(CONSTANT_ROWS))
        # With a column for each repeat of a word, a dot product is the overlap that ROUGE counts.
        words = CountVectorizer(analyzer=_numbered_tokens).fit_transform([*texts, "x"])[:-1]
        overlaps = (words @ words.T).toarray()
        lengths = overlaps.diagonal()
        scores = 2 * overlaps / np.maximum(lengths + lengths[:, None], 1)
        self.text = texts[int((scores.sum(1) - scores.diagonal()).argmax())]

    def rule(self) -> dict[str, Any]:
        return {"answer": self.text}

    def guess(self, example: Example) -> str:
        return self.text


def _numbered_tokens(text: str) -> list[str]:
    return [f"{token}/{repeat}" for token, count in Counter(tokens(text)).items() for repeat in range(count)]


class Lead(CopyingFloor):
    """The first sentence of each of the two most helpful reviews, which is about a verdict's length."""

    def guess(self, example: Example) -> str:
        return " ".join(
            re.split(r"(?<=[.!?]) ", review, maxsplit=1)[0] for review in self.field(example, "reviews")[:2]
        )


class CopyBullets(CopyingFloor):
    """Joins the bullet points with spaces."""

    def guess(self, example: Example) -> str:
        return " ".join(self.field(example, "bullets"))


class CopyInput(CopyingFloor):
    """Joins all input fields with spaces."""

    def guess(self, example: Example) -> str:
        return " ".join(map(flat_text, example.fields.values()))
