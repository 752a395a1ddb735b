"""A group of settings, in which each field declares what it affects. Names of runs and checkpoints follow from that."""

from enum import Flag, auto
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict


class Use(Flag):
    """Is written beside a field's type, as in `Annotated[int, Use.WEIGHTS | Use.TRAINING]`."""

    WEIGHTS = auto()
    """It affects the checkpoint, and so the samples too. A field that declares nothing has this and STORED."""
    INPUT = auto()
    """It chooses data or a model. A checkpoint follows the content of those, and not the setting."""
    SAMPLES = auto()
    """It affects the samples or their scores, and no checkpoint."""
    NOTHING = auto()
    """It may differ when a run is resumed."""

    TRAINING = auto()
    """It is used only by a run that trains. With several such conditions, any one is enough."""
    MODEL = auto()
    """It is used only by a method that has a pretrained model."""
    WRITING = auto()
    """It is used only by a method that writes text."""
    ITEMS = auto()
    """It is used only on bundles and reranking."""
    SHOTS = auto()
    """It is used only where a text task has worked examples."""
    THRESHOLD = auto()
    """It is used only where a task has a threshold to choose."""

    STORED = auto()
    """A checkpoint brings its own value to evaluation."""
    FIXED = auto()
    """Asking a checkpoint for another value is an error."""
    QUESTION = auto()
    """Runs that differ in it ask different questions, and get a table each."""
    TABLE = auto()
    """It applies only where the data is a plain table."""


EFFECTS = Use.WEIGHTS | Use.INPUT | Use.SAMPLES | Use.NOTHING
CONDITIONS = Use.TRAINING | Use.MODEL | Use.WRITING | Use.ITEMS | Use.SHOTS | Use.THRESHOLD
RESULTS = Use.WEIGHTS | Use.INPUT | Use.SAMPLES


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )

    @classmethod
    @cache
    def use_of(cls, key: str) -> Use:
        """A subclass that only changes a field's default keeps what its parent declared."""
        fields = (getattr(parent, "model_fields", {}).get(key) for parent in cls.__mro__)
        declared = (mark for field in fields if field for mark in field.metadata if isinstance(mark, Use))
        use = next(declared, Use.WEIGHTS | Use.STORED)
        return use if use & EFFECTS else use | Use.WEIGHTS

    @classmethod
    def keys_for(cls, use: Use) -> set[str]:
        return {key for key in cls.model_fields if cls.use_of(key) & use}

    @classmethod
    def is_used(cls, key: str, conditions: Use) -> bool:
        needed = cls.use_of(key) & CONDITIONS
        return not needed or bool(needed & conditions)

    def values_for(self, use: Use, conditions: Use = CONDITIONS) -> dict[str, Any]:
        """Gives the fields that declare `use` and are used under the `conditions` that hold."""
        values = self.model_dump(mode="json")
        chosen = {}
        for key, value in self:
            if self.use_of(key) & use and self.is_used(key, conditions):
                chosen[key] = value.values_for(RESULTS, conditions) if isinstance(value, Section) else values[key]
        return chosen
