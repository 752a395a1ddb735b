"""What the demo shop's customers search for."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from random import Random

from datamodules.demo.catalogue import BRANDS, COLORS, KINDS, MATERIALS, Product

RESULTS_PER_QUERY = {"E": 3, "S": 2, "C": 2, "I": 2}


def judged_queries(products: list[Product], random: Random) -> Iterator[tuple[str, list[tuple[Product, str]]]]:
    for kind, wish in product(KINDS, COLORS + BRANDS):
        by_label = defaultdict(list)
        for item in products:
            by_label[_label(kind, wish, item)].append(item)
        results = [
            (item, label)
            for label, count in RESULTS_PER_QUERY.items()
            for item in random.sample(by_label[label], count)
        ]
        yield f"{wish} {kind}", results


def _label(kind: str, wish: str, item: Product) -> str | None:
    """None for what the shop's search would not return. Clear cases let a tiny model learn in two minutes."""
    if item.kind != kind:
        return None if item.is_accessory or wish in (item.color, item.brand) else "I"
    if item.is_accessory:
        return "C"
    return "E" if wish in (item.color, item.brand) else "S"


def tagged_queries(count: int, random: Random) -> list[tuple[list[str], list[str]]]:
    before = {"condition": ("used", "new"), "creator": BRANDS, "color": COLORS, "material": MATERIALS}
    after = {
        "department": ("for kids", "for women"),
        "price": ("under 20", "on sale"),
        "quantity": ("2 pack",),
    }
    queries: dict[tuple[str, ...], list[str]] = {}
    while len(queries) < count:
        slots = {**before, "core_product_type": tuple(KINDS), **after}
        spans = [
            (kind, random.choice(choices).lower().split())
            for kind, choices in slots.items()
            if kind == "core_product_type" or random.random() < 0.3
        ]
        tags = [f"{'I' if place else 'B'}-{kind}" for kind, words in spans for place in range(len(words))]
        queries[tuple(word for _, words in spans for word in words)] = tags
    return random.sample([(list(tokens), tags) for tokens, tags in queries.items()], count)
