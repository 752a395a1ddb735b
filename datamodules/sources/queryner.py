"""QueryNER: the parts of a search query."""

import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from datamodules.errors import UserError
from datamodules.files.fetch import Remote, fetch
from datamodules.files.parquet import Parquet, find_file
from datamodules.formats import Tags
from datamodules.sources.base import Row, Source
from datamodules.sources.cleaning import one_line
from datamodules.splits import SPLITS
from datamodules.text import twin_key

HOME = "https://huggingface.co/datasets/bltlab/queryner/resolve/f2f9173d14243496dbcf017a9dc2ded74989a45e/data"


class QueryNer(Source):
    as_table = "datamodules.sources.layouts:TaggedQueries"

    def download(self) -> Path:
        return fetch("queryner", [Remote(f"{HOME}/{split}-00000-of-00001.parquet") for split in SPLITS])

    def index(self) -> pd.DataFrame:
        rows = [
            (f"{split}-{number}", " ".join(tokens), split, None, tokens, tags)
            for split in SPLITS
            for number, (tokens, tags) in enumerate(self._queries(find_file(self.path, f"{split}-*.parquet")))
        ]
        index = pd.DataFrame(rows, columns=["id", "group", "split", "item", "tokens", "tags"])
        return index.assign(content=index["group"].map(twin_key)) if self.settings.data_version > 1 else index

    def _queries(self, path: Path) -> Iterator[tuple[list[str], list[str]]]:
        table = Parquet(path, ["tokens", "ner_tags"])
        known = Tags(self.settings.format.labels).tags
        spellings = {tag.lower(): tag for tag in known}
        names = dict(enumerate(_class_names(table) or known))
        for number, row in enumerate(table.read().to_pylist(), start=1):
            tokens = [one_line(token) for token in row["tokens"] or []]
            tags = row["ner_tags"] or []
            if len(tokens) != len(tags) or not all(tokens):
                raise UserError(f"{path}, row {number}: every token needs some text and one tag. Mend the row.")
            tags = [one_line(names.get(tag, tag)) for tag in tags]
            if stray := [tag for tag in tags if tag.lower() not in spellings]:
                raise UserError(
                    f"{path}, row {number}: unknown tag '{stray[0]}'. Mend it, or add its type to format.labels."
                )
            self.account.read += 1
            if tokens:
                yield tokens, [spellings[tag.lower()] for tag in tags]
            else:
                self.account.leave_out("without a word")

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        for row in rows.itertuples():
            yield row.id, {"query": row.group, "tokens": row.tokens}, row.tags


def _class_names(table: Parquet) -> list[str] | None:
    """What the tag numbers stand for, if the file says."""
    info = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    return info.get("features", {}).get("ner_tags", {}).get("feature", {}).get("names")
