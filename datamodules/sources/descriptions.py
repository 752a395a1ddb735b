"""Product descriptions, from the ESCI products."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from datamodules.account import Account
from datamodules.examples import Fields
from datamodules.files.derived import derived_table
from datamodules.hashing import digest
from datamodules.sources.base import Row
from datamodules.sources.cleaning import CLEANERS
from datamodules.sources.shopping_queries import ShoppingQueries, fields_of
from datamodules.splits import SPLITS
from datamodules.text import twin_key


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


def description_group(description: str, data_version: int) -> str:
    """Grouping by description keeps a test product's variants out of training."""
    return digest(twin_key(description) if data_version > 1 else "".join(description.casefold().split()))


class Descriptions(ShoppingQueries):
    as_table = "datamodules.sources.layouts:DescribedProducts"

    def index(self) -> pd.DataFrame:
        """The products are cached, since filtering the official catalogue cleans half a million descriptions."""
        key = [self.settings.locale, bool(self.settings.prefer_support), self.settings.data_version]
        rows = derived_table([self.examples_path, self.products_path], key, self._judged_products)
        self.account = Account(unit="judged products", read=len(rows))
        self.account.leave_out(
            "that lack a title, bullet points or a description of their own", rows["group"].isna().sum()
        )
        return rows[rows["group"].notna()]

    def _judged_products(self) -> pd.DataFrame:
        """A product that the paper's filter drops has no group."""
        judged = self.judgements()
        version = self.settings.data_version
        # A product judged in several splits belongs to the last of these.
        split_of = {item: split for split in SPLITS for item in judged["product_id"][judged["split"] == split].tolist()}
        rows = []
        for item, product in self.products(set(split_of)):
            text = CLEANERS[version](product["product_description"]) if _passes_the_papers_filter(product) else ""
            # Support costs more than all the rest, so it is left out where nothing reads it.
            support = _support(fields_of(product, version)) if text and self.settings.prefer_support else 0.0
            rows.append((item, description_group(text, version) if text else None, split_of[item], item, support))
        return pd.DataFrame(rows, columns=["id", "group", "split", "item", "support"])

    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        for item, product in self.products(set(rows["id"].tolist())):
            fields = fields_of(product, self.settings.data_version)
            description = fields.pop("description")
            yield item, fields, description
