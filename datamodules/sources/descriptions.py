"""Product descriptions, from the ESCI products."""

from collections.abc import Iterator

import pandas as pd

from datamodules.hashing import digest
from datamodules.sources.base import Row
from datamodules.sources.shopping_queries import ShoppingQueries


def _gist(text: str) -> str:
    return "".join(text.casefold().split())


class Descriptions(ShoppingQueries):
    def index(self) -> pd.DataFrame:
        judged = self.judgements()
        # A product judged in several splits belongs to the last of these.
        split_of = {
            item: split
            for split in ("train", "validation", "test")
            for item in judged["product_id"][judged["split"] == split].tolist()
        }
        rows = []
        for item, product in self.products(set(split_of)):
            description, *inputs = map(
                _gist, (product["description"], product["title"], "".join(product["bullets"]))
            )
            if description and all(inputs) and description not in inputs:
                # Grouping by description keeps a test product's variants out of training.
                rows.append((item, digest(description), split_of[item], item))
        return pd.DataFrame(rows, columns=["id", "group", "split", "item"])

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        for item, product in self.products(set(rows["id"].tolist())):
            description = product.pop("description")
            yield item, product, description
