"""The settings of `linear` and `boosted` on text."""

from typing import Annotated

from pydantic import Field, PositiveInt

from lit_modules.settings import TRAINING, SystemSettings


class LinearSettings(SystemSettings):
    """It has none of its own: what there is to choose is chosen on held-out training rows."""


class BoostedSettings(SystemSettings):
    trees: Annotated[PositiveInt, TRAINING] = 300
    """The most rounds of boosting. Validation may keep fewer."""
    leaves: Annotated[int, Field(ge=2, le=4096), TRAINING] = 15
