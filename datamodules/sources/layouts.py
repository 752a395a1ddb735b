"""The four text tasks as plain tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from datamodules.account import Account
from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.tables import Cells, Table
from datamodules.settings import TaskSettings
from datamodules.sources.cleaning import CLEANERS
from datamodules.sources.columns import listed, text
from datamodules.sources.layout import ROLES, Layout, TableRow

REVIEWS = 4
EVERY_LOCALE = "all"


class ProductLayout(Layout):
    roles = (*ROLES, "locale")

    def __init__(self, settings: TaskSettings) -> None:
        super().__init__(settings)
        self.clean = CLEANERS[settings.data_version]

    def benchmark_rows(self, table: Table, account: Account) -> list[TableRow]:
        """A table with several locales keeps the rows of the setting's, and those that name none."""
        rows = list(self.rows(table))
        locales = [text(row.cells.get("locale")).lower() for row in rows]
        counts = Counter(locales)
        kept = self._kept_locales(set(counts))
        if not kept - {""} and counts.keys() - {""}:
            raise UserError(
                f"{table.path} has the locales {', '.join(sorted(counts.keys() - {''}))}. "
                f"Choose one with --set locale=..., or all with --set locale={EVERY_LOCALE}."
            )
        chosen = "locale" in self.settings.model_fields_set
        others = sum(count for locale, count in counts.items() if locale not in kept)
        reason = f"of another locale than '{self.settings.locale}' (--set locale={EVERY_LOCALE} keeps them)"
        account.leave_out(reason, others, intended=chosen)
        return [row for row, locale in zip(rows, locales, strict=True) if locale in kept]

    def _kept_locales(self, found: set[str]) -> set[str]:
        wanted = self.settings.locale
        if self.settings.data_version == 1:
            return found if len(found) == 1 else found & {wanted}
        if wanted == EVERY_LOCALE or (len(found - {""}) == 1 and wanted == TaskSettings.model_fields["locale"].default):
            return found
        parts = set(re.split("[-_]", wanted))
        return {locale for locale in found if not locale or parts <= set(re.split("[-_]", locale))}

    def fields_of(self, cells: Cells) -> Fields:
        fields = super().fields_of(cells)
        fields["bullets"] = list(filter(None, map(self.clean, listed(cells.get("bullets"), "[\r\n]"))))
        if "description" in fields:
            fields["description"] = self.clean(text(cells.get("description")))
        return fields


class JudgedPairs(ProductLayout):
    targets = ("esci_label", "label")
    optional = ("brand", "color", "bullets", "description")
    subject = "query"

    def __init__(self, settings: TaskSettings) -> None:
        super().__init__(settings)
        self.spelt = {label[0].casefold(): label for label in settings.format.labels} | self.spelt


class DescribedProducts(ProductLayout):
    targets = ("product_description", "description", "body_html")
    optional = may_lack = ("brand", "color", "bullets")
    subject = "title"

    def target_of(self, fields: Fields, cell: Any) -> str:
        return self.clean(text(cell))


class TaggedQueries(Layout):
    targets = ("ner_tags", "tags")
    subject = "query"

    def __init__(self, settings: TaskSettings) -> None:
        super().__init__(settings)
        self.spelt |= {str(number): tag for number, tag in enumerate(list(self.spelt.values()))}

    def target_of(self, fields: Fields, cell: Any) -> Any:
        numbers = isinstance(cell, str) and cell[1:2].isdigit()
        return super().target_of(fields, cell.strip("[]") if numbers else cell)


class Reviews(Layout):
    """A row per review, joined by product, or a row per product with a list of reviews."""

    targets = ("verdict", "summary")
    optional = ("title",)
    roles = (*ROLES, "votes")
    subject = "reviews"

    def rows(self, table: Table) -> Iterator[TableRow]:
        rows = list(table)
        keys = self._product_columns(rows)
        products = defaultdict[str, list[tuple[int, Cells]]](list)
        for number, cells in rows:
            name = next(filter(None, (text(cells.get(key)) for key in keys)), f"row {number}")
            products[name].append((number, cells))
        for name, product in products.items():
            yield TableRow([number for number, _ in product], self._joined(table, name, product))

    def _product_columns(self, rows: list[tuple[int, Cells]]) -> list[str]:
        """An `id` that no two rows share names reviews and not products, unless each row is a whole product."""
        ids = [text(cells.get("id")) for _, cells in rows]
        whole_products = any(len(_reviews(cells)) > 1 for _, cells in rows)
        if self.settings.data_version == 1 or whole_products or len(set(ids)) < len(ids) > ids.count(""):
            return ["item", "id", "title"]
        return ["item", "title", "target"]

    def _joined(self, table: Table, name: str, product: list[tuple[int, Cells]]) -> Cells:
        verdict = ""
        reviews = []
        for number, cells in product:
            if verdict and text(cells.get("target")) not in ("", verdict):
                raise table.error(number, f"an earlier row gives '{name}' another verdict. Keep one.")
            verdict = verdict or text(cells.get("target"))
            votes = "".join(sign for sign in text(cells.get("votes")).removesuffix(".0") if sign not in ",. '")
            if votes and not votes.isdecimal():
                raise table.error(number, f"the helpful votes are '{votes}'. Write a whole number.")
            reviews.append((-int(votes or 0), _reviews(cells)))
        # Equal votes are ordered by their text, so that sorting the file changes nothing.
        reviews.sort(key=lambda review: review if self.settings.data_version > 1 else review[:1])
        joined = {key: cell for _, cells in reversed(product) for key, cell in cells.items() if cell}
        joined |= {"target": verdict, "reviews": [review for _, texts in reviews for review in texts][:REVIEWS]}
        if joined.get("item"):
            joined["id"] = joined["item"]
        elif len({text(cells.get("id")) for _, cells in product}) > 1:
            del joined["id"]
        return joined


def _reviews(cells: Cells) -> list[str]:
    return listed(cells.get("reviews"), "(?!)")
