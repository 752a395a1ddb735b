"""The settings of the item rankers that need no language model."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from datamodules.section import Section, Use
from lit_modules.settings import (
    STRUCTURE,
    TRAINING,
    FloorSettings,
    Fraction,
    HybridSettings,
    ItemVectorSettings,
    SystemSettings,
    TrainingSettings,
)

SHORTLIST = 100
"""Against the whole catalogue, the trees rerank so many of the linear model's best items."""


class LinearRankerSettings(SystemSettings):
    """It has nothing to tune."""


class TreeSettings(Section):
    max_trees: PositiveInt = 1000
    leaves: Annotated[int, Field(ge=2, le=4096)] = 31
    learning_rate: PositiveFloat = 0.08


class BoostedRankerSettings(ItemVectorSettings):
    trees: Annotated[TreeSettings, TRAINING] = TreeSettings()


class BoostedFloorSettings(FloorSettings, ItemVectorSettings):
    """The stage before a language model has these too, so that the floor is that very model."""

    top: Annotated[int, Field(ge=2, le=SHORTLIST)] = 50
    """Against the whole catalogue, a language model reranks so many items."""


class PerCandidateSettings(HybridSettings):
    start_from: Annotated[Literal["boosted"] | None, STRUCTURE | Use.FIXED] = None
    """The system to whose score the model's own is added."""


class NetworkSettings(Section):
    width: PositiveInt = 64
    layers: PositiveInt = 2
    heads: PositiveInt = 2
    max_history: PositiveInt = 50
    dropout: Fraction = 0.4

    @model_validator(mode="after")
    def _heads_divide_width(self) -> "NetworkSettings":
        if self.width % self.heads:
            raise ValueError(f"width must be a multiple of heads, and {self.width} is not one of {self.heads}")
        return self


class SasRecSettings(TrainingSettings):
    sasrec: Annotated[NetworkSettings, STRUCTURE] = NetworkSettings()
