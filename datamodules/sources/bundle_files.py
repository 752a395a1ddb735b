"""The folder layout of the POG and Spotify bundle sets."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.catalogue import clean_title
from datamodules.errors import UserError, first_line
from datamodules.files.cache import cached
from datamodules.files.fetch import Remote, fetch
from datamodules.files.id_lines import read_id_lines

REPOSITORY = "xhLiu/BundleConstruction"
REVISION = "81b05d686972686107f348e202b71936716d2891"
HELD_OUT = {"validation": "valid", "test": "test"}
ITEMS = "item_info.json"
USERS = "ui_full.txt"
NEEDED = (ITEMS, "bi_train.txt", *(f"bi_{name}_{part}.txt" for name in HELD_OUT.values() for part in ("input", "gt")))
TENSORS = {"media": "content_feature.pt", "ui": "item_cf_feature.pt"}
"""A supplied bundle-item tensor is never read, since it may have seen test bundles."""


class Items(NamedTuple):
    ids: list[str]
    titles: list[str]
    photos: list[str | None]
    sounds: list[str | None]


class Bundle(NamedTuple):
    split: str | None
    items: np.ndarray
    given: int = 0
    """How many of the items, from the first on, the publisher gives as input."""
    key: str | None = None
    """What stands in for its name wherever something is drawn."""


def download(dataset: str) -> Path:
    from huggingface_hub import HfApi

    hub = HfApi()

    def write_listing(path: Path) -> None:
        try:
            path.write_text(json.dumps(hub.list_repo_files(REPOSITORY, repo_type="dataset", revision=REVISION)))
        except Exception as error:  # The hub's client and its transport each have their own classes.
            raise UserError(
                f"Cannot list the files of {REPOSITORY} on the hub: {first_line(error)}\n"
                "Run the command again, or download the data yourself and pass its folder to --data."
            ) from error

    listing = json.loads(cached("listings", [REPOSITORY, REVISION], write_listing).read_bytes())
    files = {Path(name).name: name for name in listing if Path(name).parent.name == dataset}
    if missing := [name for name in NEEDED if name not in files]:
        raise UserError(
            f"{REPOSITORY} has no {', '.join(missing)} for {dataset}. It holds: {', '.join(listing[:12])}. "
            "Download the data yourself and pass its folder to --data."
        )
    names = [files[name] for name in (*NEEDED, "count.json", USERS, *TENSORS.values()) if name in files]
    return fetch(dataset, [Remote(f"{hub.endpoint}/datasets/{REPOSITORY}/resolve/{REVISION}/{name}") for name in names])


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {first_line(error)}. Mend it.") from error


def read_items(folder: Path) -> Items:
    if missing := [name for name in NEEDED if not (folder / name).is_file()]:
        raise UserError(f"{folder} has no {', '.join(missing)}. Pass a folder of bundles, or use --data official.")
    path = folder / ITEMS
    info = _json(path)
    info = {str(number): item for number, item in enumerate(info)} if isinstance(info, list) else info
    if not isinstance(info, dict) or not all(isinstance(item, dict) for item in info.values()):
        raise UserError(f'{path} must map each item id to its fields, as in {{"0": {{"title": "Red kettle"}}}}.')
    counts = _json(folder / "count.json") if (folder / "count.json").exists() else {}
    if (count := counts.get("#I", len(info)) if isinstance(counts, dict) else None) != len(info):
        raise UserError(f"{path} has {len(info):,} items, and '#I' in count.json is {count}. Make them agree.")
    ids = list(map(str, range(len(info))))
    if strays := sorted(info.keys() - set(ids)):
        raise UserError(f"{path} has the item id '{strays[0]}', but ids must run from 0 to {len(ids) - 1}. Mend it.")
    items = [{key.strip().lower(): value for key, value in info[id_].items()} for id_ in ids]
    titles = [_title(item) for item in items]
    if not any(titles):
        raise UserError(f"No item in {path} has a `title` or a `track_name`. Add them.")
    return Items(
        ids,
        [title or f"Item {id_}" for id_, title in zip(ids, titles, strict=True)],
        *([str(item[key]) if item.get(key) else None for item in items] for key in ("pic", "audio")),
    )


def _title(item: dict[str, Any]) -> str:
    track = " - ".join(filter(None, (clean_title(item.get(f"{part}_name")) for part in ("track", "artist", "album"))))
    return clean_title(item.get("title_en")) or clean_title(item.get("title")) or track


def read_bundles(folder: Path, items: int) -> dict[str, Bundle]:
    lines = read_id_lines(folder / "bi_train.txt", items).by_owner()
    bundles = {name: Bundle("train", members) for name, members in lines.items()}
    for split, word in HELD_OUT.items():
        paths = [folder / f"bi_{word}_{part}.txt" for part in ("input", "gt")]
        inputs, truths = (read_id_lines(path, items).by_owner() for path in paths)
        if strays := sorted(inputs.keys() ^ truths.keys()):
            raise UserError(f"Bundle {strays[0]} is in only one of {paths[0]} and {paths[1].name}. Add or remove it.")
        for name, given in inputs.items():
            # Some folders number each split's bundles from 0.
            unique = f"{word}-{name}" if name in bundles else name
            bundles[unique] = Bundle(
                split, np.concatenate([given, truths[name][~np.isin(truths[name], given)]]), len(given)
            )
    return bundles
