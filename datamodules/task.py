"""One task's chosen examples, with its prompt and its answer format."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pandas as pd

from datamodules import splits
from datamodules.catalogue import Catalogue
from datamodules.errors import UserError
from datamodules.examples import Example, Examples
from datamodules.formats import make_format
from datamodules.hashing import digest
from datamodules.item_prompts import Dress, item_view
from datamodules.prompts import Part, Parts, Prompt, question
from datamodules.settings import TaskSettings
from datamodules.sources.base import Source
from datamodules.sources.questions import Questions


def named_class(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import '{name}': {error}. Write it as package.module:Class.") from error


class Task:
    train: Examples
    """What a model learns from, or else the worked examples of its prompt."""
    validation: Examples
    test: Examples

    def __init__(self, name: str, settings: TaskSettings, split_seed: int, seed: int = 0) -> None:
        self.name, self.settings, self.split_seed, self.seed = name, settings, split_seed, seed
        self.format = make_format(settings.format)
        self.source: Source = named_class(settings.source)(settings)
        self.source.split_seed, self.learn_from = split_seed, "train"
        index = self.source.index()
        self.pools = splits.pools(index, split_seed)
        self.leaks = len(index) - sum(map(len, self.pools.values()))
        """Rows left out because they would give a held-out answer away."""
        if self.pools["test"].empty:
            raise UserError(f"{self.source.path} has no test rows for {name}. Add some, or choose other data.")

    @property
    def has_items(self) -> bool:
        return isinstance(self.source, Questions)

    @property
    def catalogue(self) -> Catalogue:
        if not isinstance(self.source, Questions):
            raise UserError(f"{self.name} has no catalogue of items. Choose a bundle or reranking task.")
        return self.source.catalogue

    def validation_targets(self) -> list[tuple[str, str]]:
        """The group and the item of every validation question, sampled or not."""
        pool = self.pools["validation"]
        return [(group, self.catalogue.ids[item]) for group, item in zip(pool["group"], pool["target"], strict=True)]

    def keep_out(self, other: "Task") -> None:
        """Never learn from a product that `other` is tested on."""
        for split in ("train", "validation"):
            kept = splits.without(self.pools[split], "item", other.pools["test"]["item"])
            self.leaks += len(self.pools[split]) - len(kept)
            self.pools[split] = kept

    def load(self, train: pd.DataFrame, validation_size: int, scratch: Path) -> None:
        """Read the rows `train`, a validation sample and the test sample."""
        validation = splits.sample(self.pools["validation"], validation_size, self.split_seed)
        test = splits.sample(self.pools["test"], self.settings.limit, self.split_seed)
        rows = pd.concat([train, validation, test])
        known = {row.id: (row.group, [row.item] if pd.notna(row.item) else []) for row in rows.itertuples()}
        examples = Examples.write(
            (
                Example(self.name, id_, known[id_][0], fields, known[id_][1], target)
                for id_, fields, target in self.source.read(rows)
            ),
            scratch,
        )
        self.train = examples.pick(train["id"])
        self.validation = examples.pick(validation.sort_values(["group", "id"])["id"])
        self.test = examples.pick(test.sort_values(["group", "id"])["id"])

    @cached_property
    def _shots(self) -> tuple[tuple[Parts, ...], tuple[Parts, ...]]:
        shots = self.train.take(range(self.settings.shots))
        answers = tuple((Part(self.answer(shot), may_cut=not self.format.constrains),) for shot in shots)
        return tuple(map(self.question, shots)), answers

    def question(self, example: Example, dress: Dress | None = None) -> Parts:
        if self.has_items:
            example = replace(example, fields=item_view(self.settings, self.catalogue, example, dress, self.seed))
        return question(self.settings.prompt, example)

    def prompt(self, example: Example, dress: Dress | None = None) -> Prompt:
        wording, (questions, answers) = self.settings.prompt, self._shots
        return Prompt(wording.instruction.strip(), (*questions, self.question(example, dress)), answers, wording.cue)

    def answer(self, example: Example) -> str:
        return self.format.render(example.fields, example.target)

    def fingerprint(self) -> str:
        items = [self.catalogue.fingerprint] if self.has_items else []
        return digest([self.train.fingerprint(), self.test.fingerprint(), *items])

    def summary(self) -> dict[str, Any]:
        """How many rows are used of how many, and a fingerprint of those used."""
        chosen = {"train": self.train, "validation": self.validation, "test": self.test}
        return {
            "leaks_removed": self.leaks,
            **({"counts": dict(self.catalogue.counts)} if self.has_items else {}),
            **{
                split: {
                    "used": len(rows),
                    "available": len(self.pools[self.learn_from if split == "train" else split]),
                    "fingerprint": rows.fingerprint(),
                }
                for split, rows in chosen.items()
            },
        }
