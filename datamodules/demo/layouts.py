"""The demo shop as each publisher would have saved it."""

import json
from pathlib import Path
from random import Random
from zipfile import ZipFile

import pandas as pd

from datamodules.demo.catalogue import Product, catalogue
from datamodules.demo.queries import judged_queries, tagged_queries
from datamodules.sources.amasum import ARCHIVE
from datamodules.sources.shopping_queries import EXAMPLES, PRODUCTS


def write_shop(folder: Path) -> None:
    products = catalogue(Random(0))
    _shopping_queries(folder, products, Random(1))
    _queryner(folder, Random(2))
    _amasum(folder, products, Random(3))


def _shopping_queries(folder: Path, products: list[Product], random: Random) -> None:
    queries = list(judged_queries(products, random))
    random.shuffle(queries)
    judgements = pd.DataFrame(
        {
            "query": query,
            "query_id": number,
            "product_id": item.id,
            "product_locale": "us",
            "esci_label": label,
            "small_version": 1,
            "large_version": 1,
            "split": "test" if number % 5 == 0 else "train",
        }
        for number, (query, results) in enumerate(queries)
        for item, label in results
    )
    judgements.reset_index(names="example_id").to_parquet(folder / EXAMPLES.name)
    pd.DataFrame(
        {
            "product_id": item.id,
            "product_title": item.title,
            "product_description": item.description,
            "product_bullet_point": "\n".join(item.bullets),
            "product_brand": item.brand,
            "product_color": item.color,
            "product_locale": "us",
        }
        for item in products
    ).to_parquet(folder / PRODUCTS.name)


def _queryner(folder: Path, random: Random) -> None:
    queries = pd.DataFrame(tagged_queries(1300, random), columns=["tokens", "ner_tags"])
    for split, rows in {
        "train": queries[:1000],
        "validation": queries[1000:1100],
        "test": queries[1100:],
    }.items():
        rows.to_parquet(folder / f"{split}-00000-of-00001.parquet", index=False)


def _amasum(folder: Path, products: list[Product], random: Random) -> None:
    splits = ["train"] * 400 + ["valid"] * 50 + ["test"] * 100
    with ZipFile(folder / ARCHIVE.name, "w") as archive:
        for split, item in zip(splits, random.sample(products, len(splits)), strict=True):
            record = {
                "website_summaries": [{"verdict": item.verdict}],
                "customer_reviews": [{"text": text, "helpful_votes": votes} for text, votes in item.reviews(random)],
                "product_meta": {"title": item.title},
            }
            archive.writestr(f"min_10_max_100_revs_filt_complete/{split}/{item.id}.json", json.dumps(record))
