"""One task's chosen examples, with its prompt and its answer format."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from datamodules import seen, splits
from datamodules.catalogue import Catalogue
from datamodules.errors import UserError
from datamodules.examples import Example, Examples
from datamodules.files.derived import derived_file
from datamodules.formats import make_format
from datamodules.hashing import digest
from datamodules.item_prompts import ItemFields, item_view
from datamodules.neighbours import Neighbours
from datamodules.prompts import Part, Parts, Prompt, question
from datamodules.settings import Size, TaskSettings
from datamodules.sources.base import Source
from datamodules.sources.choose import open_source
from datamodules.sources.questions import Questions
from datamodules.text import flat_text, twin_key

CONSTANT_ROWS = 1000
"""The `constant` floor chooses among so many training targets."""


def _lines(rows: pd.DataFrame) -> int:
    """Counts the rows of the file behind these rows of an index."""
    return int(rows["lines"].sum()) if "lines" in rows else len(rows)


class Task:
    train: Examples
    """What a model learns from, or else the worked examples of its prompt."""
    validation: Examples
    test: Examples

    def __init__(self, name: str, settings: TaskSettings, split_seed: int, seed: int = 0) -> None:
        self.name = name
        self.settings = settings
        self.split_seed = split_seed
        self.seed = seed
        self.format = make_format(settings)
        self.learn_from = "train"

    def read_index(self) -> "Task":
        """Until this is called, the task can only build prompts and parse answers."""
        self.source: Source = open_source(self.settings)
        self.source.split_seed = self.split_seed
        index = self.source.index()
        self.pools = self.source.pools(index)
        self.leaks = len(index) - sum(map(len, self.pools.values()))
        """How many examples are left out because they would give a held-out answer away."""
        account = self.source.account
        account.read = int(account.read or len(index))
        account.leave_out("that overlap a held-out split", _lines(index) - sum(map(_lines, self.pools.values())))
        if self.source.from_table:
            account.check(self.source.path, self.settings.max_left_out)
        if self.has_items:
            unseen = self.catalogue.popularity[self.pools["test"]["target"].to_numpy(int)] == 0
            self.source.counts["test questions about an item that training never saw"] = int(unseen.sum())
        self.require(self.settings.test_on)
        return self

    def require(self, split: str) -> None:
        if self.pools[split].empty:
            other = "use --set split=random" if self.source.from_table else "choose other data"
            raise UserError(f"{self.source.path} has no {split} rows for {self.name}. Add some, or {other}.")

    @property
    def has_items(self) -> bool:
        return self.settings.has_items

    @property
    def catalogue(self) -> Catalogue:
        if not isinstance(self.source, Questions):
            raise UserError(f"{self.name} has no catalogue of items. Choose a bundle or reranking task.")
        return self.source.catalogue

    def validation_targets(self) -> list[tuple[str, str]]:
        """Gives the group and the item of each validation question whose answer a training basket may hold."""
        pool = self.pools["validation"]
        if isinstance(self.source, Questions) and not self.source.validation_in_baskets():
            return []
        return [(group, self.catalogue.ids[item]) for group, item in zip(pool["group"], pool["target"], strict=True)]

    def keep_out(self, other: "Task") -> None:
        """Never learn from a product that `other` is tested on."""
        for split in ("train", "validation"):
            kept = splits.without(self.pools[split], "item", other.pools["test"]["item"])
            self.leaks += len(self.pools[split]) - len(kept)
            self.source.account.leave_out("whose product another task tests", _lines(self.pools[split]) - _lines(kept))
            self.pools[split] = kept

    def load(self, train: pd.DataFrame, validation_size: int, scratch: TemporaryDirectory) -> None:
        """Reads the rows `train`, a validation sample and the test sample. Their files go to the folder `scratch`."""
        self._scratch = scratch  # The folder lasts as long as anything holds it.
        sample = splits.whole_groups if self.settings.ranks_queries else splits.sample
        validation = sample(self.pools["validation"], validation_size, self.split_seed)
        test = sample(self.pools[self.settings.test_on], self.settings.limit, self.split_seed)
        examples = self.read(pd.concat([train, validation, test]).drop_duplicates("id"))
        self.train = examples.pick(train["id"])
        self.validation = examples.pick(validation.sort_values(["group", "id"])["id"])
        self.test = examples.pick(test.sort_values(["group", "id"])["id"])
        if self.settings.format.kind == "grade":
            sizes = test["group"].value_counts()
            self.source.counts["test queries with one product, which no metric counts"] = int((sizes == 1).sum())
            if sizes.max() == 1:
                raise UserError(f"No test query of {self.source.path} has two products to order. Add judgements.")

    def read(self, rows: pd.DataFrame) -> Examples:
        """Gives these rows of the index as examples, in any order."""

        def write(path: Path) -> Path:
            items = [[item] if pd.notna(item) else [] for item in rows["item"]]
            known = dict(zip(rows["id"], zip(rows["group"], items, strict=True), strict=True))
            read = self.source.read(rows)
            Examples.write(
                (Example(self.name, id_, known[id_][0], fields, known[id_][1], target) for id_, fields, target in read),
                path,
            )
            return path

        ids = digest(rows["id"].tolist())
        if files := self.source.slow_files():
            key = [self.name, self.settings.model_dump(include={"source", "locale", "format", "data_version"}), ids]
            return Examples.open(derived_file(files, key, write))
        path = Path(self._scratch.name) / f"{digest([self.name, ids])}.arrow"
        return Examples.open(path if path.exists() else write(path))

    def training_sample(self, size: Size) -> Examples:
        """Gives training rows whatever the run's own training size and seed."""
        return self.read(splits.sample(self.pools["train"], size, self.split_seed))

    def chance_key(self, example: Example) -> str:
        """Gives what seeds a random guess. A shop's ids are arbitrary, so there it is the content."""
        if not self.source.from_table:
            return example.id
        names = ("context", "candidates") if self.has_items else self.settings.prompt.fields
        return "\n".join(flat_text(example.fields[name]) for name in names)

    def _text_keys(self, example: Example) -> list[str]:
        shown = sorted(twin_key(flat_text(example.fields.get(name, ""))) for name in self.settings.prompt.fields)
        return ["\n".join(shown), *([] if self.format.constrains else [f"target/{twin_key(example.target)}"])]

    def learnt_from(self) -> set[int]:
        """Gives a hash of each thing that a system has seen once it is trained on this task."""
        if isinstance(self.source, Questions):
            return seen.hashes(self.source.training_occasions(self.pools["train"]))
        return seen.hashes(key for example in self.train for key in self._text_keys(example))

    def _test_keys(self) -> Iterable[list[str]]:
        if not isinstance(self.source, Questions):
            return map(self._text_keys, self.test)
        rows = self.pools[self.settings.test_on].set_index("id").loc[self.test.column("id")]
        return ([occasion] for occasion in map(self.source.occasion, rows["basket"], rows["target"]))

    def leave_out_seen(self, learnt: set[int]) -> None:
        """Takes the rows that a checkpoint was trained on out of the test sample."""
        rows = pd.DataFrame({name: self.test.column(name) for name in ("id", "group")})
        rows["seen"] = [not learnt.isdisjoint(seen.hashes(keys)) for keys in self._test_keys()]
        if self.settings.ranks_queries:
            rows["seen"] = rows.groupby("group")["seen"].transform("any")
        count = int(rows["seen"].sum())
        if count == len(rows) or count > self.settings.max_left_out * len(rows):
            raise UserError(
                f"The checkpoint was trained on {count:,} of these {len(rows):,} test rows of {self.name}. Test it on "
                "the data and split_seed that it was trained with, or on the other rows with --set max_left_out=1."
            )
        self.source.counts["test rows left out because the checkpoint was trained on them"] = count
        self.test = self.test.pick(rows["id"][~rows["seen"]])

    @cached_property
    def shots(self) -> list[Example]:
        return self.train.take(range(self.settings.shots)) if self.settings.shots else []

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.train, self.settings.prompt.fields)

    def _worded(self, shots: list[Example]) -> tuple[tuple[Parts, ...], tuple[Parts, ...]]:
        answers = tuple((Part(self.answer(shot), may_cut=not self.format.constrains),) for shot in shots)
        return tuple(map(self.question, shots)), answers

    @cached_property
    def _worded_shots(self) -> tuple[tuple[Parts, ...], tuple[Parts, ...]]:
        return self._worded(self.shots)

    def set_item_texts(self, field: str, texts: dict[int, str]) -> None:
        """Worked examples show these too, so they are worded again."""
        self.catalogue.texts[field] = texts
        vars(self).pop("_worded_shots", None)

    def question(self, example: Example, extra_fields: ItemFields | None = None) -> Parts:
        if self.has_items:
            example = replace(
                example, fields=item_view(self.settings, self.catalogue, example, extra_fields, self.seed)
            )
        return question(self.settings.prompt, example)

    def prompt(self, example: Example, extra_fields: ItemFields | None = None) -> Prompt:
        wording = self.settings.prompt
        if self.settings.shows_nearest:
            questions, answers = self._worded(self._neighbours.nearest(example, self.settings.shots))
        else:
            questions, answers = self._worded_shots
        guide = self.format.guide(example.fields) if wording.list_labels else ""
        instruction = f"{wording.instruction.strip()} {guide}".strip()
        return Prompt(instruction, (*questions, self.question(example, extra_fields)), answers, wording.cue)

    def answer(self, example: Example) -> str:
        return self.format.render(example.fields, example.target)

    def preview(self, example: Example) -> str:
        return f"{self.prompt(example).plain_text()} {self.answer(example)}"

    def fingerprint(self) -> str:
        items = [self.catalogue.fingerprint] if self.has_items else []
        return digest([self.train.fingerprint(), self.test.fingerprint(), *items])

    def counted_fingerprint(self) -> str:
        """Of what floors count, which reaches beyond the chosen training rows."""
        pool = self.pools["train"]
        if "label" in pool:
            return digest(pool["label"].value_counts().to_dict())
        if "labels" in pool:
            return digest(sorted(pool["labels"]))
        if "constant" in self.settings.floors:
            return self.training_sample(CONSTANT_ROWS).fingerprint()
        return digest([pool[name].tolist() for name in ("tokens", "tags")] if "tags" in pool else None)

    def summary(self) -> dict[str, Any]:
        """How many rows are used of how many, and a fingerprint of those used."""
        chosen = {"train": self.train, "validation": self.validation, "test": self.test}
        return {
            "leaks_removed": self.leaks,
            "counts": dict(self.source.counts),
            "account": self.source.account.summary(),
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
