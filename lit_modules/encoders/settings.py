"""The settings of `encoder`."""

from typing import Annotated, Literal

from pydantic import PositiveFloat, PositiveInt

from lit_modules.settings import TRAINING, ClassifierSettings, EngineSettings, Fraction


class EncoderSettings(ClassifierSettings):
    """Where the model or a setting here is null, `recipes` chooses it by the task and its data."""

    epochs: PositiveInt | None = None  # type: ignore[assignment]
    learning_rate: PositiveFloat | None = None  # type: ignore[assignment]
    head_learning_rate: Annotated[PositiveFloat | None, TRAINING] = None
    """The rate of the new output layer, which has more to learn than the pretrained ones."""
    frozen_share: Annotated[Fraction | None, TRAINING] = None
    """The share of the layers, from the bottom, that keep their pretrained weights."""
    batch_size: PositiveInt = 32
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.1
    max_length: PositiveInt = 128
    engine: EngineSettings = EngineSettings(pack_tokens=2048)
