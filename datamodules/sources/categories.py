"""Products with their place in a taxonomy."""

import re

from datamodules.files.tables import Cell
from datamodules.formats.label import LEVEL
from datamodules.sources.columns import listed
from datamodules.sources.layouts import ProductLayout
from datamodules.sources.table import TableSource


class CategorisedProducts(ProductLayout):
    targets = ("category", "category_path", "product_category", "categories", "product_type", "product_class", "label")
    optional = may_lack = ("brand", "description", "color", "bullets")
    subject = "title"

    def label_text(self, cell: Cell) -> str:
        """Gives a path in one spelling, whether it was saved as a list or with any spacing."""
        levels = listed(cell, r"[>›»]+(?!=|\d)")  # noqa: RUF001
        return LEVEL.join(re.sub(r"\s+", " ", level) for level in levels)


class Categories(TableSource):
    as_table = "datamodules.sources.categories:CategorisedProducts"
    demo_table = "categories.csv"
