"""The two files of the Shopping Queries data set, which ESCI and descriptions share."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.fetch import Remote, fetch
from datamodules.files.parquet import Parquet, find_file
from datamodules.sources.base import Source
from datamodules.sources.cleaning import CLEANERS, one_line
from datamodules.sources.columns import SPLITS

HOME = "https://github.com/amazon-science/esci-data/raw/main/shopping_queries_dataset"
EXAMPLES = Remote(
    f"{HOME}/shopping_queries_dataset_examples.parquet",
    "4a735b693b4a424a6fc67f5be6e4c811495c488bbf66d02a602d308b2744263a",
)
PRODUCTS = Remote(
    f"{HOME}/shopping_queries_dataset_products.parquet",
    "25124442d064d64b26f74082d6fa09438d679efc0c183cf28d19064a2b65a265",
)
PRODUCT_COLUMNS = [
    f"product_{name}" for name in ("id", "locale", "title", "brand", "color", "bullet_point", "description")
]


def _text(column: Any) -> Any:
    return pc.utf8_trim_whitespace(column.cast(pa.string()))


class ShoppingQueries(Source):
    def download(self) -> Path:
        return fetch("esci", [EXAMPLES, PRODUCTS])

    @property
    def examples_path(self) -> Path:
        return find_file(self.path, EXAMPLES.name)

    @property
    def products_path(self) -> Path:
        return find_file(self.path, PRODUCTS.name)

    def slow_files(self) -> list[Path]:
        return [self.examples_path, self.products_path]

    def judgements(self, *columns: str) -> pd.DataFrame:
        """The locale's rows of task 2, as text, with `product_id`, `split` and `columns`."""
        wanted = ["product_id", "split", *columns]
        table = Parquet(self.examples_path, [*wanted, "product_locale", "large_version"]).read()
        locales = pc.utf8_lower(_text(table["product_locale"]))
        in_task = pc.is_in(pc.utf8_lower(_text(table["large_version"])), pa.array(["1", "true"]))
        in_locale = pc.fill_null(pc.equal(locales, self.settings.locale), False)
        self.account.read = len(table)
        self.account.leave_out("of another locale", len(table) - len(table.filter(in_locale)))
        self.account.leave_out("outside task 2", len(table.filter(pc.and_not(in_locale, in_task))))
        table = table.filter(pc.and_(in_locale, in_task))
        if not len(table):
            raise UserError(
                f"{self.examples_path} has no row with locale '{self.settings.locale}' and large_version 1. "
                f"Its locales are: {', '.join(sorted(pc.unique(locales).drop_null().to_pylist()))}. "
                "Choose one with --set locale=..."
            )
        rows = pa.table({name: _text(table[name]) for name in wanted}).to_pandas()
        for name in wanted:
            if empty := int((rows[name].fillna("") == "").sum()):
                raise UserError(f"{self.examples_path}: '{name}' is empty in {empty} rows. Fill or remove them.")
        return rows.assign(split=self.spelt_out(rows["split"], SPLITS, "split"))

    def spelt_out(self, values: pd.Series, spellings: dict[str, str], kind: str) -> pd.Series:
        result = values.str.lower().map(spellings)
        if (strays := values[result.isna()]).size:
            raise UserError(
                f"{self.examples_path} has the unknown {kind} '{strays.iloc[0]}' in column '{values.name}'. "
                f"Change it to one of: {', '.join(spellings)} (in any letter case)."
            )
        return result

    def products(self, ids: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Stream the rows of the locale's products with these ids, each once."""
        waiting = set(ids)
        for batch in Parquet(self.products_path, PRODUCT_COLUMNS).batches():
            batch = batch.filter(pc.equal(pc.utf8_lower(_text(batch["product_locale"])), self.settings.locale))
            wanted = pa.array([id_ in waiting for id_ in _text(batch["product_id"]).to_pylist()], pa.bool_())
            for product in batch.filter(wanted).to_pylist():
                if (id_ := one_line(product["product_id"])) in waiting:
                    waiting.remove(id_)
                    yield id_, product
        if waiting:
            raise UserError(
                f"{self.products_path} lacks {len(waiting)} of the judged products in locale "
                f"'{self.settings.locale}', such as {min(waiting)}. Add them, or remove their judgements."
            )


def fields_of(product: dict[str, Any], data_version: int) -> Fields:
    clean = CLEANERS[data_version]
    bullets = map(clean, str(product["product_bullet_point"] or "").splitlines())
    return {
        "title": one_line(product["product_title"]),
        "brand": one_line(product["product_brand"]),
        "color": one_line(product["product_color"]),
        "bullets": [bullet for bullet in bullets if bullet],
        "description": clean(product["product_description"]),
    }
