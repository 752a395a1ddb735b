"""The demo shop's own tables: its taxonomy, another seller's offers, and its products' attributes."""

from pathlib import Path
from random import Random

from datamodules.demo.catalogue import KINDS, Product, catalogue
from datamodules.files.spreadsheets import write_table

DEPARTMENTS = {
    "Outdoors": ("backpack", "tent", "bicycle", "yoga mat"),
    "Home": ("kettle", "desk lamp", "frying pan"),
    "Leisure": ("headphones", "guitar", "camera"),
    "Travel": ("suitcase", "watch"),
}


def write_tables(folder: Path) -> None:
    products = catalogue(Random(0))
    random = Random(4)
    categories = ([item.title, item.brand, item.description, _path(item)] for item in products)
    write_table(folder / "categories.csv", ",", ["title", "brand", "description", "category"], categories)
    pairs = [pair for item in random.sample(products, 400) for pair in _pairs(item, products, random)]
    header = ["left_title", "left_weight", "right_title", "right_weight", "label"]
    write_table(folder / "matching.csv", ",", header, pairs)
    described = (_with_attributes(item, random) for item in products)
    write_table(folder / "attributes.jsonl", None, ["title", "category", "attributes"], described)


def _department(item: Product) -> str:
    return next(name for name, kinds in DEPARTMENTS.items() if item.kind in kinds)


def _path(item: Product) -> str:
    return " > ".join([_department(item), item.kind.title(), *(["Accessories"] if item.is_accessory else [])])


def _offer(item: Product, random: Random) -> list[str]:
    title = random.choice([f"{item.name} by {item.brand}, {item.color}", f"{item.brand} {item.name} ({item.color})"])
    return [title, random.choice([f"{item.grams} g", f"{item.grams} g", ""])]


def _pairs(item: Product, products: list[Product], random: Random) -> list[list[str]]:
    """Sets a product beside its own offer, if there is one, and beside two that differ in one thing."""
    alike = [
        other
        for other in products
        if other.kind == item.kind
        and [other.brand == item.brand, other.color == item.color, other.name == item.name].count(False) == 1
    ]
    others = [*random.sample(alike, 2), *([item] if random.random() < 0.8 else [])]
    return [
        [item.title, f"{item.grams} g", *_offer(other, random), "same" if other is item else "different"]
        for other in others
    ]


def _with_attributes(item: Product, random: Random) -> list[object]:
    attributes = {"Brand": item.brand, "Color": item.color}
    if _department(item) in ("Home", "Travel"):
        attributes["Material"] = item.material
    title = " ".join([*attributes.values(), KINDS[item.kind][0] if item.is_accessory else item.kind])
    if _department(item) != "Home" and random.random() < 0.6:
        attributes["Weight"] = f"{item.grams} g"
        title += f", {item.grams} g"
    return [title, _department(item), attributes]
