"""What every answer format can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from datamodules.examples import Fields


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

    def options(self, fields: Fields) -> tuple[str, ...]:
        """Every legal answer, where they are few enough to be scored one by one."""
        return ()

    def continuations(self, fields: Fields, written: Sequence[str]) -> tuple[str, ...]:
        """The pieces of text that may follow the pieces `written`. Empty when the answer is complete."""
        return () if written else self.options(fields)

    def longest(self, fields: Fields, size: Callable[[tuple[str, ...], bool], int]) -> int:
        """A bound on any legal answer's size. `size` measures the largest of some pieces, first or not."""
        return size(self.options(fields), True) if self.options(fields) else 0
