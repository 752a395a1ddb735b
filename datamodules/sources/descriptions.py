"""Product descriptions, from the ESCI products."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from datamodules.hashing import digest
from datamodules.sources.base import Row
from datamodules.sources.cleaning import without_markup
from datamodules.sources.shopping_queries import ShoppingQueries, fields_of


def _passes_the_papers_filter(product: dict[str, Any]) -> bool:
    description, *inputs = (
        str(product[f"product_{name}"] or "").strip() for name in ("description", "title", "bullet_point")
    )
    return all(inputs) and description not in ("", *inputs)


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
            if _passes_the_papers_filter(product) and (text := without_markup(product["product_description"])):
                # Grouping by description keeps a test product's variants out of training.
                rows.append((item, digest("".join(text.casefold().split())), split_of[item], item))
        return pd.DataFrame(rows, columns=["id", "group", "split", "item"])

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        for item, product in self.products(set(rows["id"].tolist())):
            fields = fields_of(product)
            description = fields.pop("description")
            yield item, fields, description
