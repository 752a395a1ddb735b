"""Sets in which items go together by a colour that most titles do not tell.

An item's number gives its colour, its kind, and whether its title names the colour.
"""

import gzip
import json
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

from datamodules.demo.baskets import write_lines

COLOURS = ("red", "green", "blue", "yellow")
KINDS = ("lamp", "tent", "mug", "bag", "hat", "chair", "bowl", "coat", "rug", "towel")
GROUP = len(COLOURS) * len(KINDS)
ITEMS = 4 * GROUP
MEDIA_WIDTH = 32
MEDIA_NOISE = 0.3


def colour_of(item: int) -> int:
    return item % len(COLOURS)


def kind_of(item: int) -> int:
    return item % GROUP // len(COLOURS)


def is_named(item: int) -> bool:
    return item < ITEMS // 2


def _title(item: int) -> str:
    return f"{COLOURS[colour_of(item)]} {KINDS[kind_of(item)]}" if is_named(item) else KINDS[kind_of(item)]


def alike(colour: int, named: bool) -> list[int]:
    return [item for item in range(ITEMS) if colour_of(item) == colour and is_named(item) == named]


def _basket(colour: int, named: bool, size: int, random: Random) -> list[int]:
    """No two of its items are of one kind."""
    kinds = random.sample(range(len(KINDS)), size)
    return [random.choice([item for item in alike(colour, named) if kind_of(item) == kind]) for kind in kinds]


def write_bundles(folder: Path) -> None:
    """Half of the training bundles have titles that tell, and no held-out one has. All three vectors tell."""
    import torch

    random = Random(0)

    def baskets(count: int, size: int, named_share: float) -> list[list[int]]:
        return [_basket(n % len(COLOURS), random.random() < named_share, size, random) for n in range(count)]

    (folder / "item_info.json").write_text(json.dumps([{"title": _title(item)} for item in range(ITEMS)]))
    write_lines(folder / "ui_full.txt", enumerate(baskets(400, 6, 0.5)))
    write_lines(folder / "bi_train.txt", enumerate(baskets(3000, 2, 0.5)))
    for name, first, count in (("valid", 3000, 100), ("test", 3100, 400)):
        pairs = list(enumerate(baskets(count, 2, 0), first))
        write_lines(folder / f"bi_{name}_input.txt", ((number, items[:1]) for number, items in pairs))
        write_lines(folder / f"bi_{name}_gt.txt", ((number, items[1:]) for number, items in pairs))
    centres = torch.randn(len(COLOURS), MEDIA_WIDTH, generator=(generator := torch.Generator().manual_seed(0)))
    noise = MEDIA_NOISE * torch.randn(ITEMS, MEDIA_WIDTH, generator=generator)
    torch.save(centres[list(map(colour_of, range(ITEMS)))] + noise, folder / "content_feature.pt")


def write_histories(folder: Path) -> None:
    """Only the photos tell the colour of a user's purchases, and the next purchase has it in its title."""
    random = Random(1)
    (folder / "images").mkdir()
    for colour, name in enumerate(COLOURS):
        picture = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(picture).ellipse((28, 28, 228, 228), fill=name)
        picture.save(folder / "images" / f"{colour}.png")
    with gzip.open(folder / "meta_Control.json.gz", "wt") as file:
        for item in range(ITEMS):
            print({"asin": str(item), "title": _title(item), "imUrl": f"images/{colour_of(item)}.png"}, file=file)
    with gzip.open(folder / "reviews_Control_5.json.gz", "wt") as file:
        for user in range(1000):
            colour = user // 2 % len(COLOURS)
            # A user's last purchase is a test question, and the one before it a training question.
            items = [*_basket(colour, False, 2, random), *_basket(colour, True, 1 + user % 2, random)]
            for day, item in enumerate(items):
                review = {"reviewerID": f"U{user}", "asin": str(item), "unixReviewTime": 86400 * day}
                print(json.dumps(review), file=file)
