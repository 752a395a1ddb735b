"""Floors that go by the words alone: BM25 for relevance, and a dictionary for attributes."""

import math
from collections import Counter, defaultdict
from functools import cached_property
from typing import Any

from datamodules.examples import Example, Examples
from datamodules.formats.attributes import Attributes, Values, value_key
from datamodules.hashing import stable_hash
from datamodules.text import TOKEN, flat_text, tokens, visible
from lit_modules.baselines.floors import Floor, TrainedFloor

COUNTED_ROWS = 50_000
SATURATION = 1.2
LENGTH_WEIGHT = 0.75
MAX_VALUE_WORDS = 8


class RandomGrade(Floor):
    formats = ("grade",)

    def guess(self, example: Example) -> float:
        return stable_hash(f"floor/{self.task.chance_key(example)}", self.settings.seed) % 2**32 / 2**32


class Bm25(Floor):
    """Is Lucene's BM25. Its word counts are those of the training products, or of the tested ones if there are none."""

    formats = ("grade",)

    @cached_property
    def counted(self) -> Examples:
        return self.task.test if self.task.pools["train"].empty else self.task.training_sample(COUNTED_ROWS)

    def inputs(self) -> dict[str, Any]:
        return {"examples": self.counted.fingerprint()}

    def _product(self, example: Example) -> str:
        names = [name for name in self.task.settings.prompt.fields if name != "query"]
        return visible(" ".join(flat_text(example.fields[name]) for name in names))

    def prepare(self, pretrained: None) -> None:
        products = [tokens(product) for product in set(map(self._product, self.counted))]
        self.count = len(products)
        self.mean_length = sum(map(len, products)) / len(products) or 1
        self.frequency = Counter(word for words in products for word in set(words))

    def rule(self) -> dict[str, Any]:
        return {
            "k1": SATURATION,
            "b": LENGTH_WEIGHT,
            "products": self.count,
            "mean_length": self.mean_length,
            "products_by_word": self.frequency,
        }

    def guess(self, example: Example) -> float:
        counts = Counter(tokens(self._product(example)))
        damping = SATURATION * (1 - LENGTH_WEIGHT + LENGTH_WEIGHT * counts.total() / self.mean_length)
        score = 0.0
        for word in tokens(visible(self.field(example, "query"))):
            rarity = math.log(1 + (self.count - self.frequency[word] + 0.5) / (self.frequency[word] + 0.5))
            score += rarity * counts[word] / (counts[word] + damping)
        return score


class Dictionary(TrainedFloor):
    """Finds training values in the text, the longest first. Each goes to the attribute that it most often was."""

    formats = ("attributes",)

    @cached_property
    def counted(self) -> Examples:
        return self.task.training_sample(COUNTED_ROWS)

    def inputs(self) -> dict[str, Any]:
        return {"examples": self.counted.fingerprint()}

    def prepare(self, pretrained: None) -> None:
        counts = defaultdict[tuple[str, str], Counter[str]](Counter)
        for example in self.counted:
            for name, values in example.target.items():
                for value in values:
                    counts[_category(example), value_key(value)][name] += 1
        self.attribute_of = {key: max(sorted(names), key=names.__getitem__) for key, names in counts.items()}

    def rule(self) -> dict[str, Any]:
        names = ("category", "value", "attribute")
        return {"values": [dict(zip(names, (*key, name), strict=True)) for key, name in self.attribute_of.items()]}

    def guess(self, example: Example) -> Values:
        assert isinstance(self.task.format, Attributes)
        text = self.task.format.source_text(example.fields)
        words = [word.span() for word in TOKEN.finditer(text)]
        taken: set[int] = set()
        found: Values = {}
        for size in range(MAX_VALUE_WORDS, 0, -1):
            for first in range(len(words) - size + 1):
                value = text[words[first][0] : words[first + size - 1][1]]
                name = self.attribute_of.get((_category(example), value_key(value)))
                if name and name not in found and taken.isdisjoint(range(first, first + size)):
                    found[name] = [value]
                    taken.update(range(first, first + size))
        return found


def _category(example: Example) -> str:
    return value_key(flat_text(example.fields.get("category", "")))
