"""The four text tasks as plain tables."""

from collections.abc import Iterator
from typing import Any

from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.tables import Table
from datamodules.settings import TaskSettings
from datamodules.sources.cleaning import without_markup
from datamodules.sources.columns import listed, text
from datamodules.sources.descriptions import description_group
from datamodules.sources.table import Cells, Layout

REVIEWS = 4


class _Products(Layout):
    def benchmark_rows(self, table: Table) -> list[tuple[int, Cells]]:
        """A table with several locales keeps those of the setting."""
        by_locale: dict[str, list[tuple[int, Cells]]] = {}
        for number, cells in table:
            rows = by_locale.setdefault(locale := text(cells.get("locale")).lower(), [])
            if len(by_locale) == 1 or locale == self.settings.locale:
                rows.append((number, cells))
        if len(by_locale) > 1 and self.settings.locale not in by_locale:
            raise UserError(
                f"{table.path} has the locales {', '.join(sorted(by_locale))}. Choose one with --set locale=..."
            )
        return by_locale.get(self.settings.locale, rows)

    def fields_of(self, cells: Cells) -> Fields:
        fields = super().fields_of(cells)
        fields["bullets"] = list(filter(None, map(without_markup, listed(cells.get("bullets"), "[\r\n]"))))
        return fields | (
            {"description": without_markup(text(cells.get("description")))} if "description" in fields else {}
        )


class JudgedPairs(_Products):
    targets, optional = ("esci_label", "label"), ("brand", "color", "bullets", "description")

    def __init__(self, settings: TaskSettings) -> None:
        super().__init__(settings)
        self.spelt = {label[0].casefold(): label for label in settings.format.labels} | self.spelt

    def group_of(self, fields: Fields, target: Any) -> str | None:
        return str(fields.get("query", "")).casefold()


class DescribedProducts(_Products):
    targets, optional = ("product_description", "description"), ("brand", "color", "bullets")

    def target_of(self, fields: Fields, cell: Any) -> str:
        return without_markup(text(cell))

    def group_of(self, fields: Fields, target: Any) -> str:
        return description_group(target)


class TaggedQueries(Layout):
    targets = ("ner_tags", "tags")

    def __init__(self, settings: TaskSettings) -> None:
        super().__init__(settings)
        self.spelt |= {str(number): tag for number, tag in enumerate(list(self.spelt.values()))}

    def target_of(self, fields: Fields, cell: Any) -> Any:
        numbers = isinstance(cell, str) and cell[1:2].isdigit()
        return super().target_of(fields, cell.strip("[]") if numbers else cell)


class Reviews(Layout):
    """A row per review, joined by product, or a row per product with a list of reviews."""

    targets, optional = ("verdict", "summary"), ("title",)

    def rows(self, table: Table) -> Iterator[tuple[int, Cells]]:
        products: dict[str, tuple[int, Cells, list[tuple[float, str]]]] = {}
        for number, cells in table:
            key = text(cells.get("item") or cells.get("id") or cells.get("title")) or f"row {number}"
            _, first, reviews = products.setdefault(key, (number, cells, []))
            if len(verdicts := set(filter(None, (text(first.get("target")), text(cells.get("target")))))) > 1:
                raise table.error(number, f"an earlier row gives '{key}' another verdict. Keep one.")
            first["target"] = next(iter(verdicts), "")
            votes = "".join(sign for sign in text(cells.get("votes")).removesuffix(".0") if sign not in ",. '")
            if votes and not votes.isdecimal():
                raise table.error(number, f"the helpful votes are '{votes}'. Write a whole number.")
            reviews += [(float(votes or 0), review) for review in listed(cells["reviews"], "(?!)")]
        for number, first, reviews in products.values():
            best = sorted(reviews, key=lambda review: -review[0])[:REVIEWS]
            named = {"id": first["item"]} if first.get("item") else {}
            yield number, first | named | {"reviews": [review for _, review in best]}
