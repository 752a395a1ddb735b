"""How the rows of a plain table become a task's fields and targets."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from datamodules.account import Account
from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.tables import Cell, Cells, Table, cell_text, header_key
from datamodules.formats import Tags
from datamodules.formats.tags import OUTSIDE
from datamodules.settings import TaskSettings
from datamodules.sources.columns import check_mapping, listed, open_table, text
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

    targets: ClassVar[tuple[str, ...]] = ("label", "tags", "answer")
    optional: ClassVar[tuple[str, ...]] = ()
    """Fields that are read if the table has them, and that a prompt may name."""
    may_lack: ClassVar[tuple[str, ...]] = ()
    """Fields that the table need not have even though the prompt names them."""
    roles: ClassVar[tuple[str, ...]] = ROLES
    subject: ClassVar[str | None] = None
    """The field that a built-in task's examples are about. Rows that share it are one group."""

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

    def table(self, path: Path, required: Sequence[str], more: dict[str, Sequence[str]] | None = None) -> Table:
        """`more` gives the spellings of further columns."""
        more = {"target": self.targets, "query": ("tokens",) if self.kind == "tags" else (), **(more or {})}
        optional = [*self.fields, *self.roles, *filter(None, [self.subject])]
        return open_table(path, self.settings, required, optional, more)

    def labelled_table(self, path: Path) -> Table:
        times = ["time"] if self.settings.split == "time" else []
        table = self.table(path, [*self.required, "target", *times])
        check_mapping(self.settings.columns, table)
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

    def target_of(self, fields: Fields, cell: Cell) -> Any:
        """Raises ValueError with the cause."""
        if self.kind == "text":
            return text(cell)
        names = listed(cell, r"[\s,]+") if self.kind == "tags" else [text(cell)]
        if stray := [name for name in names if visible(name) not in self.spelt]:
            if self.kind == "tags":
                _check_bio(stray[0])
            labels = ", ".join(self.settings.format.labels)
            raise ValueError(f"'{stray[0]}' is not one of {labels}. Mend it, or add it to format.labels.")
        if self.kind == "tags" and len(names) != len(fields["tokens"]):
            raise ValueError(f"it has {len(fields['tokens'])} words and {len(names)} tags. Give each word one tag.")
        spelt = [self.spelt[visible(name)] for name in names]
        return spelt if self.kind == "tags" else spelt[0]

    def labels_in(self, path: Path) -> list[str]:
        """Gives each label in its most common spelling."""
        counts = Counter(filter(None, self._labels(self.labelled_table(path))))
        rarest_first = sorted(counts, key=lambda name: (counts[name], name))
        return sorted({visible(name): name for name in rarest_first}.values())

    def _labels(self, table: Table) -> Iterator[str]:
        for number, cells in table:
            if self.kind != "tags":
                yield text(cells["target"])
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

    def prompt_text(self, fields: Fields) -> str:
        return "\n".join(flat_text(fields[name]) for name in self.named)


def _check_bio(tag: str) -> None:
    if tag.upper() != OUTSIDE and not (tag[:2].upper() in ("B-", "I-") and tag[2:]):
        raise ValueError(f"'{tag}' is no BIO tag. Write O, or B- to begin a part or I- to go on with it, and its type.")
