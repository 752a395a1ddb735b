"""A prompt is a pure function of an example. Models decide later how to cut it and wrap it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePath
from string import Formatter
from typing import Any, NamedTuple

from datamodules.errors import unknown
from datamodules.examples import Example, Fields
from datamodules.settings import PromptSettings

MARK = "\ufffc"
"""Stands in a prompt's text where a slot is."""


class Slot(NamedTuple):
    """Something other than text: a photo, by its path, or a vector, by its item's number."""

    kind: str
    key: Any

    def __str__(self) -> str:
        return f"<{self.kind} {PurePath(str(self.key)).name}>"


class Part(NamedTuple):
    text: str
    may_cut: bool = False
    slot: Slot | None = None

    @classmethod
    def of(cls, slot: Slot) -> "Part":
        return cls(MARK, slot=slot)


Parts = tuple[Part, ...]


def joined(parts: Parts) -> str:
    return "".join(part.text for part in parts).strip()


@dataclass(frozen=True)
class Prompt:
    instruction: str
    questions: tuple[Parts, ...]
    """The worked examples' questions, then the one to be answered."""
    answers: tuple[Parts, ...]
    """The worked examples' answers."""
    cue: str

    def messages(self) -> list[dict[str, str]]:
        """Chat turns. The instruction opens the first, since some templates have no system role."""
        turns = []
        for number, question in enumerate(self.questions):
            opening = f"{self.instruction}\n\n" if number == 0 else ""
            turns.append({"role": "user", "content": (opening + joined(question)).strip()})
            if number < len(self.answers):
                turns.append({"role": "assistant", "content": joined(self.answers[number])})
        return turns

    def plain_text(self) -> str:
        answers = [f" {joined(answer)}" for answer in self.answers] + [""]
        turns = [f"{joined(q)}\n{self.cue}{answer}" for q, answer in zip(self.questions, answers, strict=True)]
        return "\n\n".join([self.instruction, *turns]).strip()

    def slots(self) -> list[Slot]:
        return [part.slot for question in self.questions for part in question if part.slot]

    def with_slots(self, text: str, written: Callable[[Slot], str] = str) -> str:
        """`text` is this prompt's. Each slot's mark is written out."""
        first, *rest = text.split(MARK, len(slots := self.slots()))
        return first + "".join(written(slot) + after for slot, after in zip(slots, rest, strict=True))

    def shortened(self, shorten: Callable[[Parts], Parts]) -> "Prompt":
        return replace(self, questions=tuple(map(shorten, self.questions)), answers=tuple(map(shorten, self.answers)))


def question(settings: PromptSettings, example: Example) -> Parts:
    return tuple(part for line in settings.input for part in _line(line, settings.keep, example))


@cache
def _pieces(template: str) -> list[tuple[str, str | None]]:
    # Only the template is parsed, so braces in a user's text stay text.
    return [(fixed.replace(MARK, ""), name) for fixed, name, _, _ in Formatter().parse(template)]


def fields_in(template: str) -> set[str]:
    return {name for _, name in _pieces(template) if name is not None}


def _values(template: str, fields: Fields, task: str) -> Fields:
    for name in sorted(fields_in(template) - fields.keys()):
        raise unknown(f"field in the prompt of {task}:", name, fields)
    return {name: fields[name] for name in fields_in(template)}


def filled(template: str, fields: Fields, task: str, keep: Sequence[str] = ()) -> Parts:
    """A field is text, or parts."""
    values = _values(template, fields, task)
    parts = []
    for fixed, name in _pieces(template):
        parts.append(Part(fixed))
        if name is not None:
            field_parts = values[name] if isinstance(values[name], tuple) else (Part(values[name], True),)
            parts += [part._replace(may_cut=False) for part in field_parts] if name in keep else field_parts
    return tuple(parts)


def _line(template: str, keep: list[str], example: Example) -> Iterator[Part]:
    values = _values(template, example.fields, example.task)
    repeats = max((len(value) for value in values.values() if isinstance(value, list)), default=1)
    for repeat in range(repeats):
        line_values = {
            name: next(iter(value[repeat : repeat + 1]), "") if isinstance(value, list) else value
            for name, value in values.items()
        }
        if not line_values or any(line_values.values()):
            yield from (*filled(template, line_values, example.task, keep), Part("\n"))


def fair_shares(lengths: Sequence[int], budget: int) -> list[int]:
    """Short texts stay whole, and the long ones divide the rest of the budget equally."""
    shares = [0] * len(lengths)
    for served, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        shares[index] = min(lengths[index], budget // (len(lengths) - served))
        budget -= shares[index]
    return shares


def cut(parts: Parts, budget: int, token_ends: Callable[[str], Sequence[int]], each: int | None = None) -> Parts:
    """Fit the parts that may be cut into `budget` tokens, and each into `each`.

    `token_ends` says where a text's tokens end.
    """
    sizes = [len(part.text.encode()) + 1 for part in parts if part.may_cut]
    each = each or budget
    if sum(sizes) <= budget and max(sizes, default=0) <= each:
        return parts  # No token is shorter than a byte.
    ends = {index: token_ends(part.text) for index, part in enumerate(parts) if part.may_cut}
    shares = fair_shares([min(each, len(positions)) for positions in ends.values()], budget)
    result = list(parts)
    for (index, positions), share in zip(ends.items(), shares, strict=True):
        if share < len(positions):
            result[index] = Part(parts[index].text[: positions[share - 1] if share else 0].rstrip(), True)
    return tuple(result)
