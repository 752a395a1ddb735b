"""How the rows of a plain table become a task's fields and targets."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from datamodules.account import Account
from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.tables import Cell, Cells, Table, cell_text, header_key
from datamodules.formats import Tags
from datamodules.formats.base import MAX_SHOWN_LABELS
from datamodules.formats.tags import OUTSIDE
from datamodules.settings import TaskSettings
from datamodules.sources.columns import check_mapping, listed, number_in, open_table, text
from datamodules.sources.joined import JoinedTable, Lookup
from datamodules.text import flat_text, twin_key, visible

SUBJECTS = ("query", "title", "product_title", "product_name", "text", "review", "review_text", "description")
ENOUGH_SUBJECTS = 50
ROLES = ("id", "group", "split", "item", "target")


class TableRow(NamedTuple):
    numbers: list[int]
    """The numbers of the file's rows that make up this example."""
    cells: Cells


class Layout:
    """Takes the fields that the prompt names."""

    targets: ClassVar[tuple[str, ...]] = ("label", "tags", "answer", "labels")
    optional: ClassVar[tuple[str, ...]] = ()
    """Fields that are read if the table has them, and that a prompt may name."""
    may_lack: ClassVar[tuple[str, ...]] = ()
    """Fields that the table need not have even though the prompt names them."""
    roles: ClassVar[tuple[str, ...]] = ROLES
    subject: ClassVar[str | None] = None
    """The field that a built-in task's examples are about. Rows that share it are one group."""
    unknown_product = "whose product the catalogue lacks"

    def __init__(self, settings: TaskSettings) -> None:
        self.settings = settings
        self.kind = settings.format.kind
        self.named = settings.prompt.fields
        self.fields = list(dict.fromkeys([*self.named, *self.optional]))
        may_lack = self.may_lack if settings.data_version > 1 else self.optional
        self.required = [name for name in self.named if name not in may_lack]
        self.words = next(iter(self.named), "")
        """For tags: the field whose words are tagged."""
        legal = Tags(settings.format.labels).tags if self.kind == "tags" else settings.format.labels
        self.spelt = {visible(label): label for label in legal}

    def spellings(self) -> dict[str, Sequence[str]]:
        """Gives the headers that this task knows beyond the usual ones."""
        return {"target": self.targets, "query": ("tokens",) if self.kind == "tags" else ()}

    def table(self, path: Path, required: Sequence[str], more: dict[str, Sequence[str]] | None = None) -> Table:
        """`more` gives the spellings of further columns."""
        keys = ["query_id"] if self.settings.queries else []
        optional = [*self.fields, *self.roles, *filter(None, [self.subject]), *keys, *(more or {})]
        table = open_table(path, self.settings, required, optional, self.spellings() | (more or {}))
        lookups = self.catalogue_lookups() if self.settings.catalogue else []
        if self.settings.queries:
            queries = self._side_table(self.settings.queries, "query_id", ["query"])
            lookups.append(Lookup(queries, "query_id", "query_id", {"query": "query"}, "whose query is not listed"))
        return JoinedTable(table, lookups) if lookups else table

    def _side_table(self, path: str, key: str, fields: Sequence[str]) -> Table:
        """The two files may name the key differently, so its usual names hold beside the user's."""
        table = open_table(Path(path), self.settings, [key], fields, self.spellings())
        usual = open_table(Path(path), self.settings, [key], [], columns={}).spellings[key]
        named = self.settings.columns.get("catalogue_item") if key == "item" else None
        table.spellings[key] = [named] if named else [*table.spellings[key], *usual, "id"]
        return table

    def catalogue(self, fields: Sequence[str]) -> Table:
        return self._side_table(self.settings.catalogue or "", "item", fields)

    def catalogue_lookups(self) -> list[Lookup]:
        fields = {name: name for name in self.fields if name != "query"}
        return [Lookup(self.catalogue(list(fields)), "item", "item", fields, self.unknown_product)]

    def check_columns(self, table: Table) -> None:
        sides = [lookup.table for lookup in table.lookups] if isinstance(table, JoinedTable) else []
        columns = {key: header for key, header in self.settings.columns.items() if key != "catalogue_item"}
        check_mapping(columns, table, *sides)

    def labelled_table(self, path: Path) -> Table:
        times = ["time"] if self.settings.split == "time" else []
        table = self.table(path, [*self.required, "target", *times])
        self.check_columns(table)
        headers = table.columns()
        if leaked := [name for name in self.named if headers.get(name) == headers["target"]]:
            raise UserError(
                f"{path}: the prompt's field '{leaked[0]}' is the column of targets. Take it out of the prompt, "
                "or name the targets with --set columns.target=HEADER."
            )
        return table

    def rows(self, table: Table) -> Iterable[TableRow]:
        """Gives a row per example."""
        return (TableRow([number], cells) for number, cells in table)

    def benchmark_rows(self, table: Table, account: Account) -> Iterable[TableRow]:
        """Gives the rows to train and test on, where `predict` answers all."""
        return self.rows(table)

    def fields_of(self, cells: Cells) -> Fields:
        fields: Fields = {}
        for name in self.fields:
            cell = cells.get(name, "")
            fields[name] = listed(cell, "") if isinstance(cell, list) else text(cell)
        if self.kind == "tags":
            tokens = listed(cells.get(self.words), r"\s+")
            fields |= {self.words: " ".join(tokens), "tokens": tokens}
        return fields

    def has_input(self, fields: Fields) -> bool:
        return any(fields[name] for name in self.required or self.fields)

    def label_text(self, cell: Cell) -> str:
        return text(cell)

    def _several_labels(self, cell: Cell) -> list[str]:
        """A comma parts labels only where nothing else does, and the whole cell is no label."""
        names = listed(cell, "[;|\n]")
        is_one = len(names) != 1 or visible(names[0]) in self.spelt or names[0] != text(cell)
        return names if is_one else listed(cell, ",")

    def target_of(self, fields: Fields, cell: Cell) -> Any:
        """Raises ValueError with the cause."""
        if self.kind == "text":
            return text(cell)
        if self.kind == "labels":
            return sorted(set(self._spelt_out(self._several_labels(cell))))
        if self.kind != "tags":
            return self._spelt_out([self.label_text(cell)])[0]
        tags = self._spelt_out(listed(cell, r"[\s,]+"))
        if len(tags) != len(fields["tokens"]):
            raise ValueError(f"it has {len(fields['tokens'])} words and {len(tags)} tags. Give each word one tag.")
        return tags

    def prediction_of(self, fields: Fields, cell: Cell) -> Any:
        """Reads another system's answer. Raises ValueError for one that is invalid."""
        return self.target_of(fields, cell)

    def _spelt_out(self, names: Sequence[str]) -> list[str]:
        if stray := [name for name in names if visible(name) not in self.spelt]:
            if self.kind == "tags":
                _check_bio(stray[0])
            labels = self.settings.format.labels
            legal = ", ".join(labels) if len(labels) <= MAX_SHOWN_LABELS else f"the {len(labels):,} labels"
            is_grade = self.kind == "label" and self.subject == "query" and number_in(stray[0]) is not None
            hint = " For grades, use --task relevance." if is_grade else ""
            raise ValueError(f"'{stray[0]}' is not one of {legal}. Mend it, or add it to format.labels.{hint}")
        return [self.spelt[visible(name)] for name in names]

    def found_in(self, path: Path) -> dict[str, Any]:
        """Gives the settings that were left open, as the table has them."""
        table = self.labelled_table(path)
        if self.kind == "labels":
            cells = [cells["target"] for _, cells in table]
            is_parted = any(isinstance(cell, list) or re.search(r"[;|\n]|^\[", cell) for cell in cells)
            names: Iterable[str] = (name for cell in cells for name in listed(cell, "[;|\n]" if is_parted else ","))
        else:
            names = self._labels(table)
        return {"format": {"labels": commonest_spellings(Counter(filter(None, names)))}}

    def _labels(self, table: Table) -> Iterator[str]:
        for number, cells in table:
            if self.kind != "tags":
                yield self.label_text(cells["target"])
                continue
            for tag in listed(cells["target"], r"[\s,]+"):
                try:
                    _check_bio(tag)
                except ValueError as error:
                    raise table.error(number, str(error)) from None
                yield tag[2:]

    def subject_header(self, table: Table) -> str | None:
        """Gives the column that the examples are about. It is found without the prompt, so all prompts split alike."""
        if self.subject:
            return table.headers.get(self.subject)
        rows = 0
        distinct = defaultdict[str, set[str]](set)
        wordy = Counter[str]()
        for _, header, values in table.records():
            rows += 1
            for name, value in zip(header, map(cell_text, values), strict=True):
                wordy[name] += " " in value or not value.isascii()
                if len(distinct[name]) < ENOUGH_SUBJECTS:
                    distinct[name].add(twin_key(value))
        roles = {header_key(table.headers[role]) for role in ROLES if role in table.headers}
        usable = [name for name in distinct if header_key(name) not in roles and header_key(name)]
        varied = [name for name in usable if len(distinct[name]) >= min(ENOUGH_SUBJECTS, rows / 2)]
        for subject in SUBJECTS:
            wanted = header_key(self.settings.columns.get(subject, subject))
            for name in usable if subject == "query" else varied:
                if header_key(name) == wanted and len(distinct[name]) >= min(10, rows / 2):
                    return name
        return next((name for name in varied if wordy[name] > rows / 2), None)

    def subject_of(self, cells: Cells, fields: Fields) -> str:
        return text(cells.get(self.subject or "(subject)")) or self.prompt_text(fields)

    def prompt_text(self, fields: Fields) -> str:
        return "\n".join(flat_text(fields[name]) for name in self.named)


def commonest_spellings(counts: Counter[str]) -> list[str]:
    """Gives each label once, as it is most often written."""
    rarest_first = sorted(counts, key=lambda name: (counts[name], name))
    return sorted({visible(name): name for name in rarest_first}.values())


def _check_bio(tag: str) -> None:
    if tag.upper() != OUTSIDE and not (tag[:2].upper() in ("B-", "I-") and tag[2:]):
        raise ValueError(f"'{tag}' is no BIO tag. Write O, or B- to begin a part or I- to go on with it, and its type.")
