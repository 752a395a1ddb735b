"""The demo shop's products and what is written about them."""

from dataclasses import dataclass
from itertools import product
from random import Random

# Each kind of product, an accessory for it, and what it is used for.
KINDS = {
    "backpack": ("rain cover", "long hikes"),
    "kettle": ("descaler", "morning tea"),
    "desk lamp": ("spare bulb", "late reading"),
    "tent": ("peg set", "weekend camping"),
    "yoga mat": ("carry strap", "daily stretching"),
    "frying pan": ("glass lid", "quick dinners"),
    "bicycle": ("tyre pump", "the ride to work"),
    "headphones": ("ear pads", "noisy trains"),
    "guitar": ("string set", "first lessons"),
    "suitcase": ("luggage tag", "short trips"),
    "camera": ("lens cap", "family holidays"),
    "watch": ("spare band", "everyday wear"),
}
BRANDS = ("Norvik", "Tamsel", "Orbelo", "Quillon", "Fenwyn", "Dalmora")
COLORS = ("red", "blue", "green", "black", "white", "yellow")
MATERIALS = ("steel", "bamboo", "nylon", "leather")
VIRTUES = ("light", "sturdy", "easy to clean", "good value", "comfortable", "well made")
FLAWS = ("the box is flimsy", "it scratches easily", "the manual is vague", "it smells at first")


@dataclass(frozen=True)
class Product:
    id: str
    kind: str
    brand: str
    color: str
    material: str
    is_accessory: bool
    grams: int
    years: int
    virtue: str
    flaw: str

    @property
    def name(self) -> str:
        return f"{KINDS[self.kind][0]} for {self.kind}" if self.is_accessory else self.kind

    @property
    def title(self) -> str:
        return f"{self.brand} {self.color} {self.name}"

    @property
    def bullets(self) -> list[str]:
        return [f"Made of {self.material}", f"Weighs {self.grams} g", f"{self.years} year warranty"]

    @property
    def description(self) -> str:
        return (
            f"Meet the {self.brand} {self.name}, built for {KINDS[self.kind][1]}. Its {self.color} "
            f"{self.material} body weighs just {self.grams} g, and we stand behind it for {self.years} years."
        )

    @property
    def verdict(self) -> str:
        return f"A {self.name} that owners call {self.virtue}, although {self.flaw}."

    def reviews(self, random: Random) -> list[tuple[str, int]]:
        """Texts and their helpful votes. The verdict follows from the most helpful."""
        helpful = [
            f"I bought this {self.name} for {KINDS[self.kind][1]}. It is {self.virtue}.",
            f"Arrived in {random.randint(2, 9)} days. Really {self.virtue}, and the {self.color} looks good.",
            f"Mostly happy. My one complaint is that {self.flaw}.",
            f"My second order from {self.brand}. It is {self.virtue}, but {self.flaw}.",
        ]
        idle = ["Fine.", "A gift, so I have not tried it.", "As pictured."]
        reviews = [(text, random.randint(5, 60)) for text in helpful] + [(text, 0) for text in idle]
        return random.sample(reviews, len(reviews))


def catalogue(random: Random) -> list[Product]:
    return [
        Product(
            f"DEMO{number:05}",
            kind,
            brand,
            color,
            random.choice(MATERIALS),
            is_accessory,
            random.randrange(100, 990, 10),
            random.randint(2, 5),
            random.choice(VIRTUES),
            random.choice(FLAWS),
        )
        for number, (kind, brand, color, is_accessory) in enumerate(product(KINDS, BRANDS, COLORS, (False, True)))
    ]
