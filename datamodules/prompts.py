"""A prompt is a pure function of an example. Models decide later how to cut it and wrap it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from string import Formatter
from typing import NamedTuple

from datamodules.errors import unknown
from datamodules.examples import Example
from datamodules.settings import PromptSettings


class Part(NamedTuple):
    text: str
    may_cut: bool = False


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

    def shortened(self, shorten: Callable[[Parts], Parts]) -> "Prompt":
        return replace(self, questions=tuple(map(shorten, self.questions)), answers=tuple(map(shorten, self.answers)))


def question(settings: PromptSettings, example: Example) -> Parts:
    return tuple(part for line in settings.input for part in _line(line, settings.keep, example))


def _line(template: str, keep: list[str], example: Example) -> Iterator[Part]:
    # Only the template is parsed, so braces in a user's text stay text.
    pieces = [(fixed, name) for fixed, name, _, _ in Formatter().parse(template)]
    values = {}
    for name in (name for _, name in pieces if name is not None):
        if name not in example.fields:
            raise unknown(f"field in the prompt of {example.task}:", name, example.fields)
        values[name] = example.fields[name]
    repeats = max((len(value) for value in values.values() if isinstance(value, list)), default=1)
    for repeat in range(repeats):
        texts = {
            name: "".join(value[repeat : repeat + 1]) if isinstance(value, list) else value
            for name, value in values.items()
        }
        if texts and not any(texts.values()):
            continue
        for fixed, field in pieces:
            yield Part(fixed)
            if field is not None:
                yield Part(texts[field], may_cut=field not in keep)
        yield Part("\n")


def fair_shares(lengths: Sequence[int], budget: int) -> list[int]:
    """Short texts stay whole, and the long ones divide the rest of the budget equally."""
    shares = [0] * len(lengths)
    for served, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        shares[index] = min(lengths[index], budget // (len(lengths) - served))
        budget -= shares[index]
    return shares


def cut(parts: Parts, budget: int, token_ends: Callable[[str], Sequence[int]]) -> Parts:
    """Fit the parts that may be cut into `budget` tokens. `token_ends` says where a text's tokens end."""
    if sum(len(part.text.encode()) + 1 for part in parts if part.may_cut) <= budget:
        return parts  # No token is shorter than a byte.
    ends = {index: token_ends(part.text) for index, part in enumerate(parts) if part.may_cut}
    shares = fair_shares([len(positions) for positions in ends.values()], budget)
    result = list(parts)
    for (index, positions), share in zip(ends.items(), shares, strict=True):
        if share < len(positions):
            result[index] = Part(parts[index].text[: positions[share - 1] if share else 0].rstrip(), True)
    return tuple(result)
