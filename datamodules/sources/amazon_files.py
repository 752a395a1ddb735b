"""Amazon reviews in the raw 2014 layout, the P5 layout and the 2023 layout."""

import ast
import gzip
import json
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.catalogue import clean_title
from datamodules.errors import UserError, first_line
from datamodules.files.derived import derived_table
from datamodules.files.id_lines import read_id_lines

LONGEST_LINE = 2**22
ITEM_ID = re.compile(rb"""["'](?:parent_)?asin["']\s*:\s*u?["']([^"']*)""")


def _only(paths: list[Path], kind: str, folder: Path) -> Path:
    # A file and its unpacked copy are one.
    distinct = list({path.name.removesuffix(".gz"): path for path in reversed(paths)}.values())
    if not distinct:
        raise UserError(f"{folder} holds no {kind}. Pass the folder that does, or use --data official.")
    if len(distinct) > 1:
        raise UserError(f"Both {distinct[0]} and {distinct[1]} could be the {kind}. Pass a folder with only one.")
    return distinct[0]


def find_files(folder: Path, category: str | None) -> tuple[Path, list[Path]]:
    """The metadata, and the files of purchases."""
    files = sorted(path for path in folder.iterdir() if re.search(r"\.jsonl?(\.gz)?$", path.name.lower()))
    files = [path for path in files if category and category in path.name] or files
    metas = [path for path in files if path.name.lower().startswith("meta")]
    meta = _only(metas, "metadata file (meta*.json.gz)", folder)
    if (folder / "sequential_data.txt").exists():
        return meta, [
            folder / "sequential_data.txt",
            _only(list(folder.glob("datamaps.json")), "datamaps.json", folder),
        ]
    reviews = [path for path in files if path not in metas]
    reviews = [path for path in reviews if path.name.lower().startswith("reviews")] or reviews
    return meta, [_only(reviews, "file of reviews or sequential_data.txt", folder)]


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), b""), start=1):
                if len(line) == LONGEST_LINE:
                    raise UserError(f"{path}, line {number} is longer than 4 MB. Give each record its own line.")
                if line := line.removeprefix(BOM_UTF8).strip():
                    yield number, line
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is cut off or damaged ({first_line(error)}). Download it again.") from error


def _record(path: Path, number: int, line: bytes) -> dict[str, Any]:
    """The 2014 metadata holds Python literals. They are parsed, never run."""
    try:
        record = json.loads(line) if line[1:].lstrip().startswith(b'"') else ast.literal_eval(line.decode())
        return dict(record.items())
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise UserError(f"{path}, line {number} is not a plain record: {first_line(error)[:80]}. Mend it.") from error


def _reviews(path: Path) -> Iterator[tuple[str, str, float]]:
    for number, line in _lines(path):
        review = _record(path, number, line)
        user = review.get("reviewerID") or review.get("user_id")
        item = review.get("parent_asin") or review.get("asin")
        time = str(review.get("unixReviewTime", review.get("timestamp")))
        if not (user and item and time.replace(".", "", 1).isdecimal()):
            raise UserError(
                f"{path}, line {number} needs reviewerID, asin and unixReviewTime, "
                "or user_id, parent_asin and timestamp. Mend or remove it."
            )
        yield str(user), str(item), float(time)


def _sequences(path: Path, maps: Path) -> pd.DataFrame:
    try:
        names = {int(number): str(name) for number, name in json.loads(maps.read_bytes())["id2item"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{maps} must be JSON that maps item numbers under `id2item`. Mend it.") from error
    lines = read_id_lines(path, max(names, default=0) + 1)
    if strays := set(lines.items.tolist()) - names.keys():
        raise UserError(f"{path} names item {min(strays)}, which {maps.name} lacks. Mend one of them.")
    users = np.repeat(lines.owners, np.diff(lines.starts)).astype(str)
    return pd.DataFrame(
        {"user": users, "item": [names[item] for item in lines.items.tolist()], "time": range(len(users))}
    )


def read_purchases(files: list[Path]) -> pd.DataFrame:
    """With the columns `user`, `item` and `time`."""
    if len(files) == 2:
        return _sequences(*files)
    return derived_table(files, "reviews", lambda: pd.DataFrame(_reviews(files[0]), columns=["user", "item", "time"]))


def _photo(product: dict[str, Any]) -> str | None:
    images = product.get("images") or product.get("imageURLHighRes") or product.get("imageURL") or [None]
    first = images[0] if isinstance(images, list) else images
    first = first.get("large") or first.get("hi_res") if isinstance(first, dict) else first
    place = product.get("imUrl") or (first[0] if isinstance(first, list) and first else first)
    return place if isinstance(place, str) else None


def read_products(meta: Path, purchases: list[Path], bought: set[str]) -> pd.DataFrame:
    """With the columns `item`, `title` and `photo`. Only the lines of bought items are parsed."""
    wanted = {item.encode() for item in bought}

    def products() -> Iterator[tuple[str, str, str | None]]:
        for number, line in _lines(meta):
            ids = ITEM_ID.findall(line)
            if not ids or not wanted.isdisjoint(ids):
                product = _record(meta, number, line)
                yield (
                    str(product.get("parent_asin") or product.get("asin")),
                    clean_title(product.get("title")),
                    _photo(product),
                )

    return derived_table(
        [meta, *purchases], "products", lambda: pd.DataFrame(products(), columns=["item", "title", "photo"])
    )
