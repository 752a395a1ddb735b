"""ESCI task 2: how a product relates to a query."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from datamodules.errors import UserError
from datamodules.sources.base import Row
from datamodules.sources.cleaning import one_line
from datamodules.sources.shopping_queries import ShoppingQueries, fields_of
from datamodules.text import twin_key


class Esci(ShoppingQueries):
    as_table = "datamodules.sources.layouts:JudgedPairs"

    def index(self) -> pd.DataFrame:
        rows = self.judgements("example_id", "query_id", "query", "esci_label")
        self.account.leave_out("that repeat another row", rows.duplicated().sum())
        rows = rows.drop_duplicates()
        if (repeated := rows["example_id"][rows["example_id"].duplicated()]).size:
            raise UserError(
                f"{self.examples_path} has different rows with example_id {repeated.iloc[0]}. Give each row its own id."
            )
        labels = self.settings.format.labels
        spellings = {spelling.lower(): label for label in labels for spelling in (label[0], label)}
        rows["label"] = self.spelt_out(rows.pop("esci_label"), spellings, "label")
        if self.settings.data_version > 1:
            rows["content"] = rows["query"].map({query: twin_key(query) for query in rows["query"].unique()})
        return rows.rename(columns={"example_id": "id", "query_id": "group", "product_id": "item"})

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        pairs = defaultdict(list)
        for row in rows.itertuples():
            pairs[row.item].append((row.id, one_line(row.query), row.label))
        for item, product in self.products(set(pairs)):
            fields = fields_of(product, self.settings.data_version)
            for id_, query, label in pairs[item]:
                yield id_, {"query": query, **fields}, label
