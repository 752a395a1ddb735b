"""The floors by name. One name may stand for a floor of each kind of answer."""

from datamodules.classes import named_class
from datamodules.errors import unknown
from lit_modules.baselines import floors, item_floors, lexical_floors
from lit_modules.classic.linear import LinearFloor
from lit_modules.recommenders import floors as ranker_floors

FLOORS: dict[str, tuple[type[floors.Floor], ...]] = {
    "majority": (floors.Majority, floors.MajoritySet),
    "random": (floors.RandomLabel, item_floors.RandomItem, lexical_floors.RandomGrade),
    "bm25": (lexical_floors.Bm25,),
    "dictionary": (lexical_floors.Dictionary,),
    "frequent-tag": (floors.FrequentTag,),
    "constant": (floors.Constant,),
    "lead": (floors.Lead,),
    "copy-bullets": (floors.CopyBullets,),
    "copy-input": (floors.CopyInput,),
    "blind": (item_floors.Blind,),
    "blind-title": (item_floors.BlindTitle,),
    "popularity": (item_floors.Popularity,),
    "co-occurrence": (item_floors.CoOccurrence,),
    "tf-idf": (item_floors.TfIdf,),
    "buy-again": (ranker_floors.BuyAgain,),
    "linear": (
        LinearFloor,
        ranker_floors.LinearRankerFloor,
    ),
    "boosted": (ranker_floors.BoostedFloor,),
}


def floor_class(name: str, kind: str) -> type[floors.Floor]:
    if ":" in name:
        return named_class(name, floors.Floor)
    if name not in FLOORS:
        raise unknown("floor", name, FLOORS)
    return next((floor for floor in FLOORS[name] if kind in floor.formats), FLOORS[name][0])
