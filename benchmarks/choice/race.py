"""The race on validation: each contender gets more training rows while it is in reach of the leader."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.choice.trials import Trial, best_of, lead, margin
from benchmarks.config import Request
from benchmarks.layers import merged
from benchmarks.settings import RunSettings
from datamodules.errors import UserError

GROWTH = 4
FIRST_ROWS = 1000
FIRST_ROWS_OF_A_WRITER = 128
"""A model that writes its answers is a hundred times slower, so it starts with fewer rows."""
OUT_OF_REACH = "More rows would not bring it up to the leader."
OUT_OF_TIME = "The budget ran out."


class Contender(NamedTuple):
    name: str
    request: Request


def changed(request: Request, **flags: Any) -> Request:
    return replace(request, flags=merged(request.flags, flags))


def writes(settings: RunSettings) -> bool:
    return settings.needs_model and settings.writes


def ladder(settings: RunSettings, most: int) -> list[int]:
    """Gives the training sizes. The last step is small enough to tell whether more labels would help."""
    first = FIRST_ROWS_OF_A_WRITER if writes(settings) else FIRST_ROWS
    rungs = max(1, int(math.log(max(most / first, 1), GROWTH)))
    return list(dict.fromkeys(max(1, most // GROWTH**rung) for rung in range(rungs, -1, -1)))


class Race:
    """A subclass says at which sizes a contender is tried, and how a trial is carried out."""

    def __init__(self) -> None:
        self.curves: dict[str, list[Trial]] = {}
        """By contender, its trials from the fewest training rows to the most."""
        self.stopped: dict[str, str] = {}
        """By contender, why it got no more rows or none at all."""

    @property
    def finalists(self) -> list[Trial]:
        return [curve[-1] for curve in list(self.curves.values())]

    def sizes(self, contender: Contender) -> Sequence[int | None]:
        """None stands for the contender's own settings."""
        raise NotImplementedError

    def trial(self, contender: Contender, size: int | None) -> Trial | None:
        """Gives None if the data has no more rows than the last trial had. May raise TimeoutError or UserError."""
        raise NotImplementedError

    def run(self, contenders: Sequence[Contender], side_by_side: int = 1) -> None:
        if side_by_side == 1:
            list(map(self._climb, contenders))
            return
        pool = ThreadPoolExecutor(side_by_side)
        try:
            list(pool.map(self._climb, contenders))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _climb(self, contender: Contender) -> None:
        curve: list[Trial] = []
        try:
            sizes = self.sizes(contender)
            for done, size in enumerate(sizes):
                if not self._is_in_reach(curve, len(sizes) - done):
                    self.stopped[contender.name] = OUT_OF_REACH
                    return
                if not (trial := self.trial(contender, size)):
                    return
                curve.append(trial)
                self.curves[contender.name] = curve
        except TimeoutError:
            self.stopped[contender.name] = OUT_OF_TIME
        except UserError as error:
            self.stopped[contender.name] = str(error)

    def _is_in_reach(self, curve: list[Trial], rungs_left: int) -> bool:
        """Assumes that each further step gains as much as the last did, which flatters it."""
        if len(curve) < 2 or (leader := best_of(self.finalists)) is curve[-1]:
            return True
        gain = max(0, margin(curve[-1], curve[-2]))
        return lead(curve[-1], leader).difference["high"] + gain * rungs_left >= 0
