"""What a text model must know of its task: the kind of answer, the labels, and which fields it compares."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from datamodules.errors import UserError

if TYPE_CHECKING:
    from datamodules.settings import TaskSettings

QUERY = re.compile(r"query|search|keyword|question", re.IGNORECASE)


class Schema(NamedTuple):
    kind: str
    labels: list[str]
    fields: list[str]
    by_category: Mapping[str, Sequence[str]] = MappingProxyType({})
    """The attributes that a category's products may have."""

    @classmethod
    def of(cls, task: "TaskSettings") -> "Schema":
        if not task.prompt.fields:
            raise UserError("This method reads the fields that the prompt names, and it names none. Add one.")
        return cls(task.format.kind, task.format.labels, task.prompt.fields, task.format.by_category)


class Sides(NamedTuple):
    """The fields of the two things that an example compares."""

    left: list[str]
    right: list[str]
    pairs: list[tuple[str, str]]
    """The fields that correspond."""

    @classmethod
    def named(cls, fields: Sequence[str]) -> "Sides | None":
        """Gives the sides if the names show them: `left_*` against `right_*`, or a query against the rest."""
        left = [name for name in fields if name.startswith("left_")]
        right = [name for name in fields if name.startswith("right_")]
        if left and right:
            twins = [(name, f"right_{name.removeprefix('left_')}") for name in left]
            return cls(left, right, [pair for pair in twins if pair[1] in right])
        query = next(filter(QUERY.search, fields), None)
        return cls.around(query, fields) if query else None

    @classmethod
    def around(cls, first: str, fields: Sequence[str]) -> "Sides | None":
        others = [name for name in fields if name != first]
        return cls([first], others, [(first, name) for name in others]) if others else None

    @classmethod
    def of(cls, fields: Sequence[str]) -> "Sides | None":
        """Gives the named sides, or else the first field against the rest. A single field has none."""
        return cls.named(fields) or cls.around(fields[0], fields)
