"""A label, tags or text task from one plain table."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.tables import Cell, Table
from datamodules.formats import Tags
from datamodules.hashing import digest, draw
from datamodules.prompts import fields_in
from datamodules.settings import TaskSettings
from datamodules.sources.base import Row, Source
from datamodules.sources.columns import check_mapping, listed, open_table, split_of, text

TEST_SHARE = 0.2
Cells = dict[str, Cell]


class Layout:
    """How a task's rows become fields and targets. This one takes the fields that the prompt names."""

    targets: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: TaskSettings) -> None:
        self.settings, self.kind = settings, settings.format.kind
        named = list(dict.fromkeys(name for line in settings.prompt.input for name in sorted(fields_in(line))))
        self.fields = list(dict.fromkeys([*named, *self.optional]))
        self.required = [name for name in named if name not in self.optional]
        self.words = next(iter(named), "")
        """For tags: the field whose words are tagged."""
        legal = Tags(settings.format.labels).tags if self.kind == "tags" else settings.format.labels
        self.spelt = {label.casefold(): label for label in legal}

    def table(self, path: Path, with_target: bool = True) -> Table:
        optional = [*self.fields, "id", "group", "split", "item", "votes", "locale", "target"]
        more = {"target": self.targets or ("label", "tags", "answer"), "query": ("tokens",) * (self.kind == "tags")}
        table = open_table(path, self.settings.columns, [*self.required, *["target"] * with_target], optional, more)
        if with_target:
            check_mapping(self.settings.columns, table)
        return table

    def rows(self, table: Table) -> Iterable[tuple[int, Cells]]:
        """A row per example."""
        return table

    def benchmark_rows(self, table: Table) -> Iterable[tuple[int, Cells]]:
        """Those to train and test on. `predict` answers all."""
        return self.rows(table)

    def fields_of(self, cells: Cells) -> Fields:
        own = {name: cells.get(name, "") for name in self.fields}
        fields: Fields = {
            name: listed(cell, "") if isinstance(cell, list) else text(cell) for name, cell in own.items()
        }
        if self.kind == "tags":
            tokens = listed(own[self.words], r"\s+")
            fields |= {self.words: " ".join(tokens), "tokens": tokens}
        return fields

    def group_of(self, fields: Fields, target: Any) -> str | None:
        """None stands for the example's content, so that repeats stay together."""
        return None

    def target_of(self, fields: Fields, cell: Cell) -> Any:
        """Raises ValueError with the cause."""
        if self.kind == "text":
            return text(cell)
        names = listed(cell, r"[\s,]+") if self.kind == "tags" else [text(cell)]
        if stray := [name for name in names if name.casefold() not in self.spelt]:
            raise ValueError(
                f"'{stray[0]}' is not one of {', '.join(self.settings.format.labels)}. Mend it, "
                "or add it to format.labels."
            )
        if self.kind == "tags" and len(names) != len(fields["tokens"]):
            raise ValueError(f"it has {len(fields['tokens'])} words and {len(names)} tags. Give each word one tag.")
        spelt = [self.spelt[name.casefold()] for name in names]
        return spelt if self.kind == "tags" else spelt[0]

    def labels_in(self, path: Path) -> list[str]:
        """Each in its most common spelling."""
        cells = (row["target"] for _, row in self.table(path))
        tags = (tag[2:] for cell in cells for tag in listed(cell, r"[\s,]+"))
        counts = Counter(filter(None, tags if self.kind == "tags" else map(text, cells)))
        return sorted({name.casefold(): name for name, _ in reversed(counts.most_common())}.values())


class TableSource(Source):
    def __init__(self, settings: TaskSettings, layout: Layout | None = None) -> None:
        if settings.data in ("demo", "official"):
            raise UserError(f"A task of your own has no {settings.data} data. Give it a table with --data FILE.")
        super().__init__(settings)
        self.layout = layout or Layout(settings)

    def download(self) -> Path:
        raise NotImplementedError

    def index(self) -> pd.DataFrame:
        table, layout, left_out = self.layout.table(self.path), self.layout, Counter[str]()
        self._rows: dict[str, tuple[Fields, Any]] = {}
        index = []
        for count, (number, cells) in enumerate(layout.benchmark_rows(table), start=1):
            fields = layout.fields_of(cells)
            if layout.kind == "text" and not text(cells["target"]):
                left_out["rows left out for lack of a target"] += 1
                continue
            if not any(fields[name] for name in layout.required or layout.fields):
                raise table.error(
                    number, f"'{(layout.required or layout.fields)[0]}' is empty. Fill or remove the row."
                )
            try:
                target = layout.target_of(fields, cells["target"])
            except ValueError as error:
                raise table.error(number, str(error)) from None
            if not (id_ := text(cells.get("id", str(count)))):
                raise table.error(number, "the id is empty. Fill it, or remove the column.")
            if id_ in self._rows:
                if self._rows[id_] != (fields, target):
                    raise table.error(number, f"an earlier row has the id '{id_}' too. Give each row its own.")
                left_out["repeated rows counted once"] += 1
                continue
            self._rows[id_], content = (fields, target), digest(str(fields).casefold())
            group = text(cells.get("group")) or layout.group_of(fields, target) or content
            split = split_of(table, number, cells["split"]) if "split" in cells else None
            index.append((id_, group, split, text(cells.get("item")) or None, content, target, fields.get("tokens")))
        for name in layout.required:
            if self._rows and not any(fields[name] for fields, _ in self._rows.values()):
                raise UserError(f"{self.path}: '{name}' is empty in every row. Fill it, or take it out of the prompt.")
        self.counts |= left_out
        answer = {"label": "label", "tags": "tags", "text": "answer"}[layout.kind]
        rows = pd.DataFrame(index, columns=["id", "group", "split", "item", "content", answer, "tokens"])
        self.counts["rows with the same input as another"] = int(rows["content"].duplicated().sum())
        if rows["split"].isna().all():
            groups = sorted(set(rows["group"]), key=lambda group: draw(f"test/{group}", self.split_seed))
            test = set(groups[: max(1, round(TEST_SHARE * len(groups)))])
            rows["split"] = ["test" if group in test else "train" for group in rows["group"]]
        return rows

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        return ((id_, *self._rows[id_]) for id_ in rows["id"])
