"""Invented files of the official data sets' sizes."""

import gzip
import json
import zipfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from datamodules.sources.amasum import ARCHIVE
from datamodules.sources.shopping_queries import EXAMPLES, PRODUCTS


def _texts(length: int) -> Iterator[str]:
    """Stretches of one long text of invented words. They compress about as well as real text."""
    random = np.random.default_rng(length)
    words = ["".join(map(chr, random.integers(97, 123, random.integers(3, 9)))) for _ in range(5000)]
    text = " ".join(random.choice(words, 400_000, p=(weights := 1 / np.arange(1, 5001)) / weights.sum()))
    for number in count():
        yield text[(start := number * 104_729 % (len(text) - length)) : start + length]


def esci(folder: Path, share: float) -> None:
    random = np.random.default_rng(0)
    pairs = int(2_621_288 * share)
    products = int(1_814_924 * share)
    ids = np.char.add("B", np.arange(products).astype(str))
    queries = np.arange(pairs) // 20
    locales = random.choice(["us", "es", "jp"], products, p=[0.69, 0.14, 0.17])
    judged = np.arange(pairs) % products
    examples = {
        "example_id": np.arange(pairs),
        "query": np.char.add("query number ", queries.astype(str)),
        "query_id": queries,
        "product_id": ids[judged],
        "product_locale": locales[judged],
        "esci_label": random.choice(list("ESCI"), pairs),
        "large_version": np.ones(pairs, dtype=int),
        "split": np.where(queries % 4, "train", "test"),
    }
    pq.write_table(pa.table(examples), folder / EXAMPLES.name)
    lengths = {"title": 100, "description": 400, "bullet_point": 500, "brand": 10, "color": 6}
    texts = {f"product_{name}": _texts(length) for name, length in lengths.items()}
    schema = pa.schema([(name, pa.string()) for name in ("product_id", "product_locale", *texts)])
    with pq.ParquetWriter(folder / PRODUCTS.name, schema) as file:
        for rows in np.array_split(np.arange(products), 8):
            columns = [[next(stream) for _ in rows] for stream in texts.values()]
            file.write_table(pa.table([ids[rows].tolist(), locales[rows].tolist(), *columns], schema=schema))


def amasum(folder: Path, share: float) -> None:
    texts = _texts(400)
    with zipfile.ZipFile(folder / ARCHIVE.name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number in range(int(31_483 * share)):
            reviews = [{"text": next(texts), "helpful_votes": place % 7} for place in range(75)]
            product = {"website_summaries": [{"verdict": next(texts)[:120]}], "customer_reviews": reviews}
            split = {0: "valid", 1: "test"}.get(number % 10, "train")
            archive.writestr(f"complete/{split}/B{number}.json", json.dumps(product))


def amazon(folder: Path, share: float) -> None:
    """Clothing: 1.5 million lines of metadata, of which 23,033 items are bought, by 39,387 users."""
    random = np.random.default_rng(0)
    texts = _texts(800)
    lines = int(1_503_384 * share)
    with gzip.open(folder / "meta_Large.json.gz", "wt", compresslevel=1) as file:
        for number in range(lines):
            file.write(f"{{'asin': 'B{number}', 'title': '{(text := next(texts))[:70]}', 'description': '{text}'}}\n")
    with gzip.open(folder / "reviews_Large_5.json.gz", "wt", compresslevel=1) as file:
        for number, item in enumerate((random.integers(lines // 65, size=int(278_677 * share)) * 65).tolist()):
            review = {
                "reviewerID": f"U{number // 7}",
                "asin": f"B{item}",
                "reviewText": next(texts)[:300],
                "unixReviewTime": number,
            }
            file.write(json.dumps(review) + "\n")


def spotify(folder: Path, share: float) -> None:
    random = np.random.default_rng(0)
    items = int(254_155 * share)
    bundles = int(20_000 * share)

    def write(name: str, owners: range, size: int) -> None:
        with (folder / name).open("w") as file:
            for owner in owners:
                file.write(str([owner, *random.integers(items, size=size).tolist()])[1:-1] + "\n")

    texts = _texts(16)
    info = {number: {f"{part}_name": next(texts) for part in ("track", "artist", "album")} for number in range(items)}
    (folder / "item_info.json").write_text(json.dumps(info))
    write("ui_full.txt", range(int(118_994 * share)), 305)
    write("bi_train.txt", range(bundles * 7 // 10), 63)
    for name, owners in (
        ("valid", range(bundles * 7 // 10, bundles * 8 // 10)),
        ("test", range(bundles * 8 // 10, bundles)),
    ):
        for part in ("input", "gt"):
            write(f"bi_{name}_{part}.txt", owners, 32)
    for name, width in (("content_feature.pt", 512), ("item_cf_feature.pt", 64)):
        torch.save(torch.randn(items, width), folder / name)
