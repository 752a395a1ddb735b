"""What every answer format can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from datamodules.examples import Fields

MAX_SHOWN_LABELS = 50


def choices_line(opening: str, labels: Sequence[str]) -> str:
    """Gives nothing for so many labels that they would swamp the prompt."""
    return f"{opening}: {'; '.join(labels)}." if 0 < len(labels) <= MAX_SHOWN_LABELS else ""


class Parsed(NamedTuple):
    prediction: Any
    valid: bool


class Format(ABC):
    constrains: ClassVar[bool] = True
    """Whether `continuations` describes every legal answer."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = tuple(labels)

    @abstractmethod
    def render(self, fields: Fields, target: Any) -> str:
        """The answer that a model is taught to give."""

    @abstractmethod
    def parse(self, fields: Fields, output: str) -> Parsed:
        """Read an output strictly."""

    def completed(self, free: Any, constrained: Any) -> Any:
        """Gives what a valid free answer stands as under constrained decoding."""
        return free

    def restricted(self, fields: Fields, prediction: Any) -> Any:
        """Gives a valid free answer without the parts that constrained decoding would not allow."""
        return prediction

    def decided(self, prediction: Any, scores: Mapping[str, float], threshold: float | None) -> Any:
        """Gives the prediction of a valid answer that has a score for each option."""
        return prediction

    def guide(self, fields: Fields) -> str:
        """Gives a sentence that lists what an answer may hold, for the end of the instruction."""
        return ""

    def options(self, fields: Fields) -> tuple[str, ...]:
        """Every legal answer, where they are few enough to be scored one by one."""
        return ()

    def continuations(self, fields: Fields, written: Sequence[str]) -> tuple[str, ...]:
        """The pieces of text that may follow the pieces `written`. Empty when the answer is complete."""
        return () if written else self.options(fields)

    def longest(self, fields: Fields, size: Callable[[tuple[str, ...], bool], int]) -> int:
        """A bound on any legal answer's size. `size` measures the largest of some pieces, first or not."""
        return size(self.options(fields), True) if self.options(fields) else 0
