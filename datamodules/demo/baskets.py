"""The demo shop's bundles, purchase histories and pictures."""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

from datamodules.demo.catalogue import BRANDS, COLORS, KINDS, Product, catalogue

THEMES = (
    ("backpack", "tent", "bicycle"),
    ("kettle", "frying pan", "desk lamp"),
    ("headphones", "guitar", "yoga mat"),
    ("suitcase", "camera", "watch"),
)


def _products(folder: Path) -> list[Product]:
    """Writes a picture of each: a shape for its kind, in its colour."""
    products = [item for item in catalogue(Random(0)) if item.brand in BRANDS[:2]]
    (folder / "images").mkdir()
    for item in products:
        picture = Image.new("RGB", (96, 96), "#dddddd")
        kind = list(KINDS).index(item.kind)
        ImageDraw.Draw(picture).regular_polygon(
            (48, 48, 22 if item.is_accessory else 42), 3 + kind % 4, rotation=30 * (kind // 4), fill=item.color
        )
        picture.save(folder / "images" / f"{item.id}.png")
    return products


def _basket(products: list[Product], size: int, random: Random) -> list[int]:
    """Items of one theme, mostly in one colour."""
    theme = random.choice(THEMES)
    color = random.choice(COLORS)
    fitting = [
        n for n, item in enumerate(products) if item.kind in theme and (item.color == color or random.random() < 0.03)
    ]
    return random.sample(fitting, size)


def write_lines(path: Path, rows: Iterable[tuple[int, list[int]]]) -> None:
    path.write_text("".join(", ".join(map(str, [owner, *items])) + "\n" for owner, items in rows))


def write_bundles(folder: Path) -> None:
    products = _products(folder)
    random = Random(4)
    bundles = list(enumerate(_basket(products, random.randint(2, 4), random) for _ in range(320)))
    users = list(enumerate(_basket(products, 5, random) for _ in range(200)))
    info = {n: {"id": item.id, "title": item.title, "pic": f"images/{item.id}.png"} for n, item in enumerate(products)}
    (folder / "item_info.json").write_text(json.dumps(info))
    (folder / "count.json").write_text(json.dumps({"#U": len(users), "#I": len(products), "#B": len(bundles)}))
    write_lines(folder / "ui_full.txt", users)
    write_lines(folder / "bi_train.txt", bundles[:224])
    for name, held_out in (("valid", bundles[224:256]), ("test", bundles[256:])):
        write_lines(folder / f"bi_{name}_input.txt", ((n, items[: len(items) // 2]) for n, items in held_out))
        write_lines(folder / f"bi_{name}_gt.txt", ((n, items[len(items) // 2 :]) for n, items in held_out))


def write_histories(folder: Path) -> None:
    products = _products(folder)
    random = Random(5)
    with gzip.open(folder / "meta_Demo.json.gz", "wt") as file:
        for item in products:
            print({"asin": item.id, "title": item.title, "imUrl": f"images/{item.id}.png"}, file=file)
    with gzip.open(folder / "reviews_Demo_5.json.gz", "wt") as file:
        for user in range(240):
            for day, number in enumerate(_basket(products, random.randint(4, 6), random)):
                review = {"reviewerID": f"U{user:03}", "asin": products[number].id, "unixReviewTime": 86400 * day}
                print(json.dumps(review), file=file)
