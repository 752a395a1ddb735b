"""Bundle completion: given some of a bundle's items, find another."""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.bundle_splits import cold_split, random_split
from datamodules.catalogue import Catalogue, incidence, incidence_of
from datamodules.errors import UserError
from datamodules.files.id_lines import read_id_lines
from datamodules.files.media import MediaFiles
from datamodules.hashing import stable_hash
from datamodules.sources import bundle_files
from datamodules.sources.bundle_files import Bundle, Items
from datamodules.sources.questions import WHOLE, Questions

OWNER_SAMPLE = 200


class Bundles(Questions):
    demo_part = "bundles"
    as_table = "datamodules.sources.order_bundles:OrderBundles"
    split_kinds: tuple[str, ...] = ("published", "random", "cold")
    questions_per_bundle: int | None = None

    def download(self) -> Path:
        if not self.settings.dataset:
            raise UserError("This task has no official data. Pass a folder to --data, or use --task pog or spotify.")
        return bundle_files.download(self.settings.dataset)

    def stored(self) -> tuple[Items, dict[str, Bundle]]:
        self.items_file = self.folder / bundle_files.ITEMS
        items = bundle_files.read_items(self.folder)
        return items, bundle_files.read_bundles(self.folder, len(items.ids))

    def index(self) -> pd.DataFrame:
        items, self._every = self.stored()
        count = len(items.ids)
        folder = self.folder
        self._bundles = self._split(
            {name: bundle for name, bundle in self._every.items() if len(bundle.items) > 1}, count
        )
        train = {name: bundle.items for name, bundle in self._bundles.items() if bundle.split == "train"}
        self.catalogue = Catalogue(
            items.ids,
            items.titles,
            MediaFiles(items.ids, items.photos, self.items_file.parent, self.settings.photos),
            MediaFiles(items.ids, items.sounds, folder),
            incidence_of(list(train.values()), count),
            list(train),
            histories=False,
            cold=self.settings.split == "cold",
        )
        self._count_left_out()
        if self.path.is_dir():
            self._add_extras(folder, count)
        rows = []
        for name, bundle in self._bundles.items():
            for target in bundle.items[bundle.given :][: self.questions_per_bundle].tolist():
                id_ = f"{name}/{items.ids[target]}"
                key = f"{bundle.key}/{target}" if bundle.key else id_
                rows.append((id_, key, name, bundle.split, name, target))
        rows += [(name, self._bundles[name].key or name, name, WHOLE, name, -1) for name in train]
        return pd.DataFrame(rows, columns=["id", "id_key", "group", "split", "basket", "target"]).assign(item=None)

    def _count_left_out(self) -> None:
        """A table's account is in its rows, and a folder's in bundles."""
        if not self.from_table:
            self.account.unit = "bundles"
            self.account.read = len(self._every)
        for name, bundle in self._every.items():
            if name not in self._bundles:
                reason = "that would warm a cold split" if len(bundle.items) > 1 else "with a single item"
                self.account.leave_out(reason, len(bundle.items) if self.from_table else 1, intended=True)

    def _add_extras(self, folder: Path, count: int) -> None:
        catalogue = self.catalogue
        users = folder / bundle_files.USERS
        catalogue.tensors = {
            kind: folder / name for kind, name in bundle_files.TENSORS.items() if (folder / name).exists()
        }
        if users.exists():
            catalogue.users_file = users
            catalogue.users = cache(lambda: incidence(*read_id_lines(users, count)[1:], count))
            if self.settings.data_version > 1:
                catalogue.users_own_bundles = cache(self._users_own_bundles)

    def _users_own_bundles(self) -> bool:
        """Pairs do not count, since some user has any two items that go together."""
        tested = [bundle.items for bundle in self._bundles.values() if bundle.split == "test" and len(bundle.items) > 2]
        assert self.catalogue.users
        users = self.catalogue.users()
        if not (tested and users.nnz):
            return False
        sample = incidence_of(tested[:OWNER_SAMPLE], len(self.catalogue.ids))
        most_shared = (users @ sample.T).max(axis=0).toarray().ravel()
        return bool(np.mean(most_shared == sample.sum(axis=1)) > 0.5)

    def _split(self, bundles: dict[str, Bundle], count: int) -> dict[str, Bundle]:
        name_of = {bundle.key or name: name for name, bundle in bundles.items()}
        sets = {key: bundles[name].items for key, name in name_of.items()}
        splits = {bundle.split for bundle in bundles.values()}
        if self.settings.split == "cold":
            split_of = cold_split(sets, count, self.split_seed)
        elif self.settings.split == "random" or splits == {None}:
            self.account.split = "at random, 8:1:1"
            split_of = random_split(sets, self.split_seed)
        else:
            split_of = {key: str(bundles[name].split) for key, name in name_of.items()}
            if "validation" not in splits:
                spare = random_split({key: sets[key] for key in sets if split_of[key] == "train"}, self.split_seed)
                split_of |= {key: split for key, split in spare.items() if split == "validation"}
        return {name_of[key]: self._asked(key, bundles[name_of[key]], split_of[key]) for key in sorted(split_of)}

    def _asked(self, key: str, bundle: Bundle, split: str) -> Bundle:
        """Where the publisher has not said which items are given, a random half is."""
        if bundle.given and self.settings.split == "published":
            return bundle
        items = np.random.default_rng(stable_hash(key, self.split_seed)).permutation(np.sort(bundle.items))
        return Bundle(split, items, len(items) // 2, bundle.key)

    def occasion(self, basket: str, target: int) -> str:
        titles = sorted(self.catalogue.titles[item] for item in self._bundles[basket].items)
        return "\n".join([basket, *titles])

    def training_occasions(self, questions: pd.DataFrame) -> list[str]:
        return [self.occasion(name, -1) for name in self.catalogue.basket_names]

    def given(self, basket: str, split: str, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        bundle = self._bundles[basket]
        return random.permutation(np.sort(bundle.items[: bundle.given]))[: self.settings.seed_items], bundle.items

    @cached_property
    def _held_out_items(self) -> np.ndarray:
        return np.unique(np.concatenate([bundle.items for bundle in self._bundles.values() if bundle.split != "train"]))

    def pool(self, training: bool) -> np.ndarray:
        """A cold split keeps negatives apart too. Else being new would give the answer away."""
        if self.settings.split != "cold":
            return super().pool(training)
        return np.flatnonzero(self.catalogue.popularity) if training else self._held_out_items

    def statistics(self, tested: Sequence[str]) -> list[dict[str, Any]]:
        items = len(self.catalogue.ids)
        pairs = sum(len(bundle.items) for bundle in self._every.values())
        lines = read_id_lines(self.catalogue.users_file, items) if self.catalogue.users_file else None
        users, clicks = (len(lines.owners), len(lines.items)) if lines else (0, 0)  # The paper counts repeats too.
        figures = {
            **{"#U": users, "#I": items, "#B": len(self._every), "#B-I": pairs, "#U-I": clicks},
            **{"#Avg.I/B": pairs / len(self._every), "#Avg.B/I": pairs / items},
            **{"#Avg.I/U": clicks / max(1, users), "#Avg.U/I": clicks / items},
        }
        return [figures]
