"""The export of a ranker: what it recommends beside each item, as a table that needs no model."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from datamodules.examples import Example
from datamodules.files.spreadsheets import write_table
from datamodules.module import Step
from datamodules.sources.questions import item_fields
from datamodules.unlabelled import shortlist
from lit_modules.answer import Answer
from lit_modules.recommenders.evidence import blocks
from lit_modules.system import System

FILE = "related.csv"
ITEMS = "items.csv"
MAX_ITEMS = 10_000
PER_ITEM = 10
USAGE = f"""## Use

`{FILE}` needs no library. For each of the {MAX_ITEMS:,} most bought items, it lists the {PER_ITEM} items
that the model ranks first when that item alone is given.
For whole baskets or histories, use `lightning predict` with the run."""


def write_related(system: System, folder: Path) -> None:
    catalogue = system.only_task().catalogue
    write_table(folder / ITEMS, ",", ["item", "title"], zip(catalogue.ids, catalogue.titles, strict=True))
    write_table(folder / FILE, ",", ["item", "title", "rank", "related_item", "related_title"], _rows(system))


@torch.no_grad()
def _rows(system: System) -> Iterator[list[str | int]]:
    task = system.only_task()
    catalogue = task.catalogue
    ranks_all = system.ranks_catalogue and not system.settings.needs_model
    for items in blocks(np.argsort(-catalogue.popularity, kind="stable")[:MAX_ITEMS].tolist()):
        offered = {item: [] if ranks_all else shortlist(catalogue, [item], PER_ITEM) for item in items}
        asked = [Example(task.name, "", "", item_fields(catalogue, [item], offered[item]), [], None) for item in items]
        for item, sample in zip(items, system.predict_step(Step(0, asked))[-len(asked) :], strict=True):
            scores = Answer.of(sample).scores or {}
            ranking = catalogue.rows(sorted(scores, key=scores.__getitem__, reverse=True))
            others = [other for other in ranking if other != item]
            for rank, other in enumerate(others[:PER_ITEM], start=1):
                yield [catalogue.ids[item], catalogue.titles[item], rank, catalogue.ids[other], catalogue.titles[other]]
