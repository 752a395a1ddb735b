"""Answers that are items: one lettered choice, or a ranking of all the candidates."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any

from datamodules.errors import UserError
from datamodules.examples import Fields
from datamodules.formats.base import Format, Parsed
from datamodules.formats.title_lists import read_ranking
from datamodules.hashing import stable_hash

MAX_LETTERS = 20
LETTER = re.compile(r"\(?([A-Z])(?:[.:)](?:\s.*)?)?", re.DOTALL)


def letters(count: int) -> tuple[str, ...]:
    if count > MAX_LETTERS:
        raise UserError(
            f"A lettered question has {MAX_LETTERS} candidates at most, not {count}. "
            "Lower `candidates`, or use --method per-candidate."
        )
    return tuple(ascii_uppercase[:count])


def picks(prediction: Any) -> list[str | None]:
    """A choice or a ranking as ids, best first. None is an invented title, or no answer."""
    return prediction if isinstance(prediction, list) else [prediction]


class ItemFormat(Format):
    """The target is an item's id."""

    tie_fields = ("context", "candidates")
    """The fields whose hash breaks ties. Titles leave a shop's ids without effect."""

    def by_score(self, fields: Fields, scores: Sequence[float]) -> list[str]:
        """Gives the candidates' ids, best first. Equal scores give chance, wherever the target stands."""
        context, names = (fields[key] for key in self.tie_fields)
        seed = stable_hash("/".join([*context, *sorted(names)]), 0)
        places = sorted(range(len(names)), key=lambda place: (-scores[place], stable_hash(names[place], seed)))
        return [fields["candidate_ids"][place] for place in places]

    @abstractmethod
    def from_scores(self, fields: Fields, scores: Sequence[float]) -> Any:
        """The prediction of a system that scores each candidate."""


class Choice(ItemFormat):
    def render(self, fields: Fields, target: str) -> str:
        return self.options(fields)[fields["candidate_ids"].index(target)]

    def parse(self, fields: Fields, output: str) -> Parsed:
        """An offered letter, alone or as the list shows it: `B`, `(B)`, `B. Red kettle`."""
        match = LETTER.fullmatch(output.strip())
        offered = self.options(fields)
        if match and match[1] in offered:
            return Parsed(fields["candidate_ids"][offered.index(match[1])], True)
        return Parsed(None, False)

    def options(self, fields: Fields) -> tuple[str, ...]:
        return letters(len(fields["candidates"]))

    def from_scores(self, fields: Fields, scores: Sequence[float]) -> str:
        return self.by_score(fields, scores)[0]


class Ranking(ItemFormat):
    def render(self, fields: Fields, target: str) -> str:
        first = fields["candidates"][fields["candidate_ids"].index(target)]
        titles = sorted(fields["candidates"], key=lambda title: title != first)
        return "\n".join(f"{number}. {title}" for number, title in enumerate(titles, start=1))

    def parse(self, fields: Fields, output: str) -> Parsed:
        """An invented title keeps its rank, as None. An answer that names no candidate is invalid."""
        ranking = [
            None if place is None else fields["candidate_ids"][place]
            for place in read_ranking(output, fields["candidates"])
        ]
        return Parsed(ranking, True) if any(id_ is not None for id_ in ranking) else Parsed([], False)

    def completed(self, free: list[str | None], constrained: list[str]) -> list[str]:
        """The candidates that the free answer names keep their order, and the others follow."""
        return list(dict.fromkeys(id_ for id_ in [*free, *constrained] if id_ is not None))

    def continuations(self, fields: Fields, written: Sequence[str]) -> tuple[str, ...]:
        number, title_is_next = divmod(len(written), 2)
        if title_is_next:
            return tuple(line for line in _lines(fields) if line not in written)
        return (f"{number + 1}.",) if number < len(fields["candidates"]) else ()

    def longest(self, fields: Fields, size: Callable[[tuple[str, ...], bool], int]) -> int:
        return sum(size((f"{n + 1}.",), n == 0) + size((line,), False) for n, line in enumerate(_lines(fields)))

    def from_scores(self, fields: Fields, scores: Sequence[float]) -> list[str]:
        return self.by_score(fields, scores)


def _lines(fields: Fields) -> list[str]:
    # The line break keeps one title from being the start of another.
    return [f" {title}\n" for title in fields["candidates"]]
