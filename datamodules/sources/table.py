"""Any task without items, from one plain table."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from datamodules import splits
from datamodules.classes import named_class
from datamodules.errors import UserError
from datamodules.files.tables import Table
from datamodules.hashing import digest, stable_hash
from datamodules.settings import TaskSettings
from datamodules.sources.base import Row, Source
from datamodules.sources.columns import split_of, text, times_of
from datamodules.sources.joined import UNJOINED
from datamodules.sources.layout import Layout
from datamodules.text import plain_words, twin_key

TEST_SHARE = 0.2


class TableSource(Source):
    from_table = True
    split_kinds = ("published", "random", "time")
    demo_part = "tables"
    demo_table: str | None = None

    def __init__(self, settings: TaskSettings, layout: Layout | None = None) -> None:
        super().__init__(settings.model_copy(update={"data": str(self.table_path(settings))}))
        self.layout = layout or Layout(settings)

    @classmethod
    def table_path(cls, settings: TaskSettings) -> Path:
        demo_table = getattr(named_class(settings.source), "demo_table", None)
        if settings.data == "demo" and demo_table:
            from datamodules.demo import demo_shop

            return demo_shop(cls.demo_part) / demo_table
        if settings.data in ("demo", "official"):
            raise UserError(f"This task has no {settings.data} data. Give it a table with --data FILE.")
        return Path(settings.data)

    def download(self) -> Path:
        raise NotImplementedError

    def index(self) -> pd.DataFrame:
        table = self.layout.labelled_table(self.path)
        self.account.columns = dict.fromkeys(self.layout.named) | table.headers
        if subject := self.layout.subject_header(table):
            table.spellings["(subject)"] = [subject]
        rows = _frame(self._usable_rows(table))
        self.account.read = self.account.left_out.total() + (rows["lines"].sum() if len(rows) else 0)
        self.account.check(self.path, self.settings.max_left_out)
        for name in self.layout.required:
            if not any(fields[name] for fields in rows["fields"]):
                raise UserError(f"{self.path}: '{name}' is empty in every row. Fill it, or take it out of the prompt.")
        rows = self.grouped(rows)
        self.counts["rows with the same input as another"] = int(rows["content"].duplicated().sum())
        if self.settings.split == "time":
            rows["split"] = self._split_by_time(rows, table)
        elif rows["split"].isna().all():
            rows["split"] = self._random_split(rows, subject)
        rows["tokens"] = [fields.get("tokens") for fields in rows["fields"]]
        rows[self.layout.kind] = rows["target"]  # Floors find the targets under the name of their kind.
        return rows

    def _usable_rows(self, table: Table) -> Iterator[dict[str, object]]:
        layout = self.layout
        by_id: dict[str, object] = {}
        for place, (numbers, cells) in enumerate(layout.benchmark_rows(table, self.account), start=1):
            fields = layout.fields_of(cells)
            if UNJOINED in cells:
                self.account.leave_out(str(cells[UNJOINED]), len(numbers))
                continue
            if not layout.has_input(fields):
                self.account.leave_out(f"without a {(layout.required or layout.fields)[0]}", len(numbers))
                continue
            try:
                target = layout.target_of(fields, cells["target"]) if cells["target"] else None
            except ValueError as error:
                raise table.error(numbers[0], str(error)) from None
            if target in (None, ""):
                self.account.leave_out("without a target", len(numbers))
                continue
            if id_ := text(cells.get("id")):
                if id_ in by_id:
                    if by_id[id_] != (fields, target):
                        raise table.error(numbers[0], f"an earlier row has the id '{id_}' too. Give each row its own.")
                    self.account.leave_out("that repeat another row and its id", len(numbers), intended=True)
                    continue
                by_id[id_] = (fields, target)
            given_split = "split" in table.headers and self.settings.split == "published"
            yield {
                "id": id_,
                "place": place,
                "number": numbers[0],
                "lines": len(numbers),
                "group": text(cells.get("group")),
                "split": split_of(table, numbers[0], cells.get("split", "")) if given_split else None,
                "item": text(cells.get("item")) or None,
                "time": text(cells.get("time")),
                "subject": layout.subject_of(cells, fields),
                "fields": fields,
                "target": target,
            }

    def grouped(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Adds groups, ids and keys that follow from the content, so that sorting the file changes none of them."""
        rows["name"] = [plain_words(subject) for subject in rows["subject"]]
        rows["input"] = [self.layout.prompt_text(fields) for fields in rows["fields"]]
        rows["content"] = [digest(twin_key(shown)) for shown in rows["input"]]
        rows["written"] = list(map(str, rows["target"]))
        rows = rows.sort_values(["name", "written", "input", "id"], ignore_index=True)
        rows["id_key"] = _numbered(rows["name"])
        rows["id"] = rows["id"].where(rows["id"] != "", _content_ids(rows))

        component = _components(self._links(rows))
        rows["group_key"] = rows.groupby(component)["id_key"].transform("first")
        given = rows["group"].where(rows["group"] != "").groupby(component).transform("first")
        rows["group"] = given.fillna(rows["group_key"])
        return rows.drop(columns=["name", "input", "written", "subject"])

    def _links(self, rows: pd.DataFrame) -> list[pd.Series]:
        """Gives columns such that rows which share a value in any of them are one group."""
        subjects = rows["name"].str.replace(" ", "")
        if not self.layout.subject:
            # A user's own groups and splits stand. Twins of a whole input are still kept out of training.
            subjects = (rows["split"].fillna("") + "/" + subjects).where(rows["group"] == "")
        links = [subjects, rows["group"].where(rows["group"] != "")]
        if self.layout.kind == "text":
            links.append(rows["written"].map(twin_key))
        return links

    def _random_split(self, rows: pd.DataFrame, subject: str | None) -> np.ndarray:
        keys = rows["group_key"] if "group_key" in rows else rows["group"]
        groups = sorted(set(keys), key=lambda group: stable_hash(f"test/{group}", self.split_seed))
        shared = self.account.columns.get("group") or subject or "the prompt's fields"
        self.account.split = f"at random, keeping rows together that share '{shared}'"
        return np.where(keys.isin(groups[: max(1, round(TEST_SHARE * len(groups)))]), "test", "train")

    def _split_by_time(self, rows: pd.DataFrame, table: Table) -> np.ndarray:
        seconds = times_of(table, dict(zip(rows["time"], rows["number"], strict=True)), self.settings.date_format)
        self.account.split = "by time"
        return splits.by_time(rows["time"].map(seconds).to_numpy(float), np.ones(len(rows)), TEST_SHARE)

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        return zip(rows["id"], rows["fields"], rows["target"], strict=True)


def _frame(rows: Iterator[dict[str, object]]) -> pd.DataFrame:
    """Builds the frame in parts, since a dictionary for every row at once would take twice its memory."""
    parts = [pd.DataFrame(part, dtype=object) for part in iter(lambda: list(islice(rows, 5000)), [])]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def _numbered(names: pd.Series) -> pd.Series:
    """Tells equal names apart by a number after all but the first."""
    repeat = names.groupby(names).cumcount()
    return names.where(repeat == 0, names + "/" + (repeat + 1).astype(str))


def _content_ids(rows: pd.DataFrame) -> pd.Series:
    """The letter keeps a spreadsheet from reading an id as a number."""
    texts = rows["subject"].where(~rows["subject"].duplicated(keep=False), rows["subject"] + "\n" + rows["input"])
    return _numbered(pd.Series([f"r{digest(shown)}" for shown in texts]))


def _components(links: list[pd.Series]) -> np.ndarray:
    """Joins each row to the first that has the same value, in any of the columns."""
    count = len(links[0])
    rows = np.arange(count)
    firsts = [pd.Series(rows).groupby(link).transform("first").fillna(pd.Series(rows)).astype(int) for link in links]
    edges = (np.tile(rows, len(links)), np.concatenate(firsts))
    return connected_components(coo_array((np.ones(len(edges[0])), edges), shape=(count, count)), directed=False)[1]
