"""Pairs of records, which are the same product or different ones."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.files.tables import Table
from datamodules.settings import TaskSettings
from datamodules.sources.joined import Lookup
from datamodules.sources.layout import ROLES, Layout
from datamodules.sources.table import TableSource
from datamodules.text import flat_text, twin_key

SIDES = {"left": "ltable", "right": "rtable"}
"""Each side has the name that the Magellan sets give it too."""
SAME = ("same", "match", "1", "1.0", "yes", "y", "true")
DIFFERENT = ("different", "no match", "non-match", "0", "0.0", "no", "n", "false")
IDENTIFIER = re.compile(r"(.*_)?id|(.*_)?cluster|index")
"""Such a column says nothing of the product, and a cluster's id gives the answer away."""


def _snake_case(header: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", header)).strip("_").lower()


def _of_side(headers: Sequence[str], side: str) -> set[str]:
    pattern = re.compile(rf"(?:{side}|{SIDES[side]})_(.+)|(.+)_{side}")
    return {match[1] or match[2] for match in map(pattern.fullmatch, headers) if match}


class RecordPairs(Layout):
    targets = ("label", "match", "is_match", "same", "is_duplicate")
    roles = (*ROLES, "left_id", "right_id")

    def __init__(self, settings: TaskSettings) -> None:
        super().__init__(settings)
        for label in settings.format.labels:
            self.spelt = dict.fromkeys(SAME if label == settings.format.positive else DIFFERENT, label) | self.spelt

    def spellings(self) -> dict[str, Sequence[str]]:
        parts = (name.partition("_")[::2] for name in (*self.fields, *self.roles))
        paired = {
            f"{side}_{name}": (f"{name}_{side}", f"{SIDES[side]}_{name}") for side, name in parts if side in SIDES
        }
        return super().spellings() | paired

    def catalogue_lookups(self) -> list[Lookup]:
        columns = {
            side: {name: name.removeprefix(f"{side}_") for name in self.fields if name.startswith(f"{side}_")}
            for side in SIDES
        }
        table = self.catalogue([name for names in columns.values() for name in names.values()])
        return [Lookup(table, "item", f"{side}_id", columns[side], self.unknown_product) for side in SIDES]

    def found_in(self, path: Path) -> dict[str, Any]:
        """Repeats each line of the prompt that has a `*` for every field that both sides have."""
        bare = self.settings.model_copy(update={"catalogue": None})
        table = RecordPairs(bare).table(path, ["target"])
        headers = [*map(_snake_case, table.all_headers()), *self.settings.columns]
        paired = _of_side(headers, "left") & _of_side(headers, "right")
        if self.settings.catalogue:
            products = self.catalogue([])
            paired |= set(map(_snake_case, set(products.all_headers()) - {products.columns()["item"]}))
        # The order is ours, so that moving the file's columns changes no prompt.
        names = sorted(paired, key=lambda name: (name not in ("title", "name"), name == "description", name))
        if not (names := [name for name in names if name and not IDENTIFIER.fullmatch(name)]):
            raise UserError(
                f"{path} has no pair of columns such as left_title and right_title. Rename two, or name them with "
                "--set columns.left_title=HEADER --set columns.right_title=HEADER."
            )
        lines = self.settings.prompt.input
        expanded = [line.replace("*", name) for line in lines for name in (names if "_*}" in line else ["*"])]
        return {"prompt": {"input": expanded}}

    def _side(self, fields: Fields, side: str) -> str:
        return "\n".join(flat_text(fields[name]) for name in self.named if name.startswith(f"{side}_"))

    def has_input(self, fields: Fields) -> bool:
        return all(self._side(fields, side).strip() for side in SIDES)

    def subject_header(self, table: Table) -> str | None:
        return table.headers.get(self.named[0])

    def subject_of(self, cells: Any, fields: Fields) -> str:
        return self._side(fields, "left")

    def prompt_text(self, fields: Fields) -> str:
        """A pair is the same example whichever record comes first."""
        return "\n".join(sorted((self._side(fields, side) for side in SIDES), key=twin_key))


class Matching(TableSource):
    as_table = "datamodules.sources.matching:RecordPairs"
    demo_table = "matching.csv"
