"""AmaSum: a product's verdict from its most helpful reviews."""

import json
import zipfile
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from datamodules.errors import UserError, first_line
from datamodules.files.derived import derived_table
from datamodules.files.fetch import Remote, fetch
from datamodules.files.table_formats import READERS
from datamodules.hashing import digest
from datamodules.sources.base import Row, Source
from datamodules.sources.cleaning import one_line
from datamodules.sources.layouts import REVIEWS
from datamodules.text import twin_key

ARCHIVE = Remote(
    "https://abrazinskas.s3.eu-west-1.amazonaws.com/downloads/projects/selsum/data/raw_min_10_max_100_revs.zip"
)
SPLITS = {"train": "train", "valid": "validation", "test": "test"}


class AmaSum(Source):
    as_table = "datamodules.sources.layouts:Reviews"

    def download(self) -> Path:
        return fetch("amasum", [ARCHIVE])

    @classmethod
    def reads_as_table(cls, file: Path) -> bool:
        return file.suffix.lower() in READERS

    def slow_files(self) -> list[Path]:
        return sorted({path if isinstance(path, Path) else self._archive for path in self._files})

    @cached_property
    def _files(self) -> dict[PurePath, Callable[[], bytes]]:
        """How to read each product's file, in the archive or unpacked."""
        files: dict[PurePath, Callable[[], bytes]] = {}
        if self.path.is_dir():
            folders = [self.path, *filter(Path.is_dir, sorted(self.path.iterdir()))]
            files = {path: path.read_bytes for top in folders for name in SPLITS for path in top.glob(f"{name}/*.json")}
        archives = (
            [self.path]
            if self.path.is_file()
            else [*self.path.glob(ARCHIVE.name), *self.path.glob(f"*/{ARCHIVE.name}")]
        )
        if archives and not files:
            try:
                self._archive = archives[0]
                archive = zipfile.ZipFile(archives[0])
            except zipfile.BadZipFile as error:
                raise UserError(f"{archives[0]} is cut off or is not a zip file. Download it again.") from error
            files = {PurePath(archives[0], name): partial(archive.read, name) for name in archive.namelist()}
        return {
            path: read
            for path, read in files.items()
            if path.parent.name in SPLITS and path.suffix == ".json" and not path.name.startswith(".")
        }

    def index(self) -> pd.DataFrame:
        if not self._files:
            raise UserError(
                f"{self.path} holds neither AmaSum's zip file nor its train, valid and test folders. "
                "Pass the folder that does, or use --data official."
            )
        rows = [
            (f"{path.parent.name}-{path.stem}", path.stem, SPLITS[path.parent.name], path.stem, path)
            for path in self._files
        ]
        index = pd.DataFrame(rows, columns=["id", "group", "split", "item", "file"]).drop_duplicates("id")
        self.account.unit = "products"
        if self.settings.data_version == 1:
            return index

        def verdicts() -> pd.DataFrame:
            keys = [(id_, digest(twin_key(verdict))) for id_, _, verdict in self.read(index)]
            return pd.DataFrame(keys, columns=["id", "content"])

        # Variants of a product have their own ids and one verdict.
        return index.merge(derived_table(self.slow_files(), "verdicts", verdicts), on="id")

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        for row in rows.itertuples():
            try:
                yield row.id, *_product(json.loads(self._files[row.file]()))
            except (ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
                raise UserError(f"{row.file} is not an AmaSum product: {cause}. Mend or remove it.") from error


def _product(product: dict[str, Any]) -> tuple[dict[str, Any], str]:
    verdicts = [one_line(summary.get("verdict")) for summary in product["website_summaries"]]
    reviews = [review for review in product["customer_reviews"] if one_line(review.get("text"))]
    if not any(verdicts) or not reviews:
        raise ValueError("it needs a verdict and a review")
    # The sort is stable, so ties keep the order of the file.
    reviews.sort(key=lambda review: -float(str(review.get("helpful_votes") or 0).replace(",", "")))
    fields = {
        "title": one_line((product.get("product_meta") or {}).get("title")),
        "reviews": [one_line(review["text"]) for review in reviews[:REVIEWS]],
    }
    return fields, next(filter(None, verdicts))
