"""The positive controls: each question offers one item of each colour, so that knowing the colour settles it."""

from collections.abc import Iterator
from random import Random

import pandas as pd

from datamodules.demo.controls import COLOURS, alike, colour_of, is_named, kind_of
from datamodules.errors import UserError
from datamodules.sources.base import Row
from datamodules.sources.bundles import Bundles
from datamodules.sources.histories import Histories
from datamodules.sources.questions import Questions, item_fields


class Control(Questions):
    def read(self, rows: pd.DataFrame) -> Iterator[Row]:
        if self.settings.data != "demo" or self.settings.candidates != len(COLOURS):
            raise UserError("A control makes its own data and candidates. Leave --data and `candidates` out.")
        for id_, fields, target in super().read(rows):
            if target is not None:
                offered = self._offered(id_, int(target), list(map(int, fields["context_ids"])))
                context = self.catalogue.rows(fields["context_ids"])
                fields |= item_fields(self.catalogue, context, self.catalogue.rows(map(str, offered)))
            yield id_, fields, target

    def _offered(self, id_: str, target: int, given: list[int]) -> list[int]:
        """The negatives' titles tell as much as the target's, and their kinds are drawn as its kind was."""
        random = Random(id_)
        offered = [target]
        for colour in sorted(set(range(len(COLOURS))) - {colour_of(target)}):
            taken = set(map(kind_of, offered if is_named(target) != is_named(given[0]) else offered + given))
            listed = (item for item in alike(colour, is_named(target)) if str(item) in self.catalogue.numbers)
            offered.append(random.choice([item for item in listed if kind_of(item) not in taken]))
        return random.sample(offered, len(offered))


class ControlBundles(Control, Bundles):
    demo_part = "control-bundles"


class ControlHistories(Control, Histories):
    demo_part = "control-histories"

    def index(self) -> pd.DataFrame:
        """Keeps the questions about a user's first purchase whose title tells the colour."""
        rows = super().index()
        ids = self.catalogue.ids
        first = {
            user: next(item for item in items if is_named(int(ids[item]))) for user, items in self._histories.items()
        }
        return rows[rows["target"] == rows["basket"].map(first)]
