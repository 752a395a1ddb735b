"""Product descriptions, from the ESCI products."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from datamodules.examples import Fields
from datamodules.files.derived import derived_table
from datamodules.hashing import digest
from datamodules.sources.base import Row
from datamodules.sources.cleaning import without_markup
from datamodules.sources.shopping_queries import ShoppingQueries, fields_of
from datamodules.splits import SPLITS


def _passes_the_papers_filter(product: dict[str, Any]) -> bool:
    description, *inputs = (
        str(product[f"product_{name}"] or "").strip() for name in ("description", "title", "bullet_point")
    )
    return all(inputs) and description not in ("", *inputs)


def _support(fields: Fields) -> float:
    """The share of a description's distinct words that the bullet points give and the title does not."""
    description, title, bullets = (
        set(re.findall(r"\w+", text.casefold()))
        for text in (fields["description"], fields["title"], " ".join(fields["bullets"]))
    )
    return len(description & bullets - title) / max(1, len(description))


def description_group(description: str) -> str:
    """Grouping by description keeps a test product's variants out of training."""
    return digest("".join(description.casefold().split()))


class Descriptions(ShoppingQueries):
    as_table = "datamodules.sources.layouts:DescribedProducts"

    def index(self) -> pd.DataFrame:
        """Cached, since filtering the official catalogue means cleaning half a million descriptions."""
        key = [self.settings.locale, bool(self.settings.prefer_support)]
        return derived_table([self.examples_path, self.products_path], key, self._filtered)

    def _filtered(self) -> pd.DataFrame:
        judged = self.judgements()
        # A product judged in several splits belongs to the last of these.
        split_of = {item: split for split in SPLITS for item in judged["product_id"][judged["split"] == split].tolist()}
        rows = []
        for item, product in self.products(set(split_of)):
            if _passes_the_papers_filter(product) and (text := without_markup(product["product_description"])):
                # Support costs more than all the rest, so it is left out where nothing reads it.
                support = _support(fields_of(product)) if self.settings.prefer_support else 0.0
                rows.append((item, description_group(text), split_of[item], item, support))
        return pd.DataFrame(rows, columns=["id", "group", "split", "item", "support"])

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        for item, product in self.products(set(rows["id"].tolist())):
            fields = fields_of(product)
            description = fields.pop("description")
            yield item, fields, description
