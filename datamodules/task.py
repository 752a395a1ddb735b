"""One task's chosen examples, with its prompt and its answer format."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules import splits
from datamodules.catalogue import Catalogue
from datamodules.errors import UserError
from datamodules.examples import Example, Examples
from datamodules.files.derived import derived_file
from datamodules.formats import make_format
from datamodules.formats.items import ItemFormat
from datamodules.hashing import digest
from datamodules.item_prompts import Dress, item_view
from datamodules.prompts import Part, Parts, Prompt, question
from datamodules.settings import TaskSettings
from datamodules.sources.base import Source
from datamodules.sources.choose import open_source
from datamodules.sources.questions import Questions


class Task:
    train: Examples
    """What a model learns from, or else the worked examples of its prompt."""
    validation: Examples
    test: Examples

    def __init__(self, name: str, settings: TaskSettings, split_seed: int, seed: int = 0) -> None:
        self.name, self.settings, self.split_seed, self.seed = name, settings, split_seed, seed
        self.format = make_format(settings.format)
        self.learn_from = "train"

    def read_index(self) -> "Task":
        """Until this is called, the task can only build prompts and parse answers."""
        self.source: Source = open_source(self.settings)
        self.source.split_seed = self.split_seed
        index = self.source.index()
        self.pools = splits.pools(index, self.split_seed)
        self.leaks = len(index) - sum(map(len, self.pools.values()))
        """Rows left out because they would give a held-out answer away."""
        if self.pools[tested := self.settings.test_on].empty:
            raise UserError(f"{self.source.path} has no {tested} rows for {self.name}. Add some, or choose other data.")
        return self

    @property
    def has_items(self) -> bool:
        return isinstance(self.format, ItemFormat)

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
        test = splits.sample(self.pools[self.settings.test_on], self.settings.limit, self.split_seed)
        rows = pd.concat([train, validation, test]).drop_duplicates("id")

        def write(path: Path) -> Path:
            known = {row.id: (row.group, [row.item] if pd.notna(row.item) else []) for row in rows.itertuples()}
            read = self.source.read(rows)
            Examples.write(
                (Example(self.name, id_, known[id_][0], fields, known[id_][1], target) for id_, fields, target in read),
                path,
            )
            return path

        if files := self.source.slow_files():
            key = [
                self.name,
                self.settings.model_dump(include={"source", "locale", "format"}),
                digest(rows["id"].tolist()),
            ]
            examples = Examples.open(derived_file(files, key, write))
        else:
            examples = Examples.open(write(scratch))
        self.train = examples.pick(train["id"])
        self.validation = examples.pick(validation.sort_values(["group", "id"])["id"])
        self.test = examples.pick(test.sort_values(["group", "id"])["id"])

    @cached_property
    def shots(self) -> list[Example]:
        return self.train.take(range(self.settings.shots)) if self.settings.shots else []

    @cached_property
    def _worded_shots(self) -> tuple[tuple[Parts, ...], tuple[Parts, ...]]:
        answers = tuple((Part(self.answer(shot), may_cut=not self.format.constrains),) for shot in self.shots)
        return tuple(map(self.question, self.shots)), answers

    def set_item_texts(self, field: str, texts: dict[int, str]) -> None:
        """Worked examples show these too, so they are worded again."""
        self.catalogue.texts[field] = texts
        vars(self).pop("_worded_shots", None)

    def question(self, example: Example, dress: Dress | None = None) -> Parts:
        if self.has_items:
            example = replace(example, fields=item_view(self.settings, self.catalogue, example, dress, self.seed))
        return question(self.settings.prompt, example)

    def prompt(self, example: Example, dress: Dress | None = None) -> Prompt:
        wording, (questions, answers) = self.settings.prompt, self._worded_shots
        return Prompt(wording.instruction.strip(), (*questions, self.question(example, dress)), answers, wording.cue)

    def answer(self, example: Example) -> str:
        return self.format.render(example.fields, example.target)

    def fingerprint(self) -> str:
        items = [self.catalogue.fingerprint] if self.has_items else []
        return digest([self.train.fingerprint(), self.test.fingerprint(), *items])

    def counted_fingerprint(self) -> str:
        """Of what floors count, which reaches beyond the chosen training rows."""
        pool = self.pools["train"]
        if "label" in pool:
            return digest(pool["label"].value_counts().to_dict())
        return digest([pool[name].tolist() for name in ("tokens", "tags")] if "tags" in pool else None)

    def summary(self) -> dict[str, Any]:
        """How many rows are used of how many, and a fingerprint of those used."""
        chosen = {"train": self.train, "validation": self.validation, "test": self.test}
        return {
            "leaks_removed": self.leaks,
            "counts": dict(self.source.counts),
            **{
                split: {
                    "used": len(rows),
                    "available": len(
                        self.pools[{"train": self.learn_from, "test": self.settings.test_on}.get(split, split)]
                    ),
                    "fingerprint": rows.fingerprint(),
                }
                for split, rows in chosen.items()
            },
        }
