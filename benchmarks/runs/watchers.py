"""Who is told of a run as it goes: the caller's callbacks and loggers, and W&B."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WandbRun:
    """Says where a run is logged live."""

    project: str
    name: str
    group: str | None = None
    folder: str | None = None
    """Where W&B keeps its own files. By default that is the run's folder."""


@dataclass(frozen=True)
class Watchers:
    callbacks: Sequence[Any] = ()
    loggers: Sequence[Any] = ()
    wandb: WandbRun | None = None
