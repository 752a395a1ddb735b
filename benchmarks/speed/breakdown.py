"""Where the time of one of our jobs goes. Stopwatches around a few functions disturb it less than a profiler."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from torch import nn

from benchmarks.runs.run import Run
from benchmarks.settings import RunSettings
from benchmarks.speed.ceiling import clock
from benchmarks.speed.contenders import job_seconds
from lit_modules.engine.attention import RowLayout, TreeLayout
from lit_modules.fused import FusedLinear
from lit_modules.hardware import device_of
from lit_modules.llm.linear import LowRank

HEADER = ["phase", "passes", "seconds", "linear layers", "attention", "the rest"]
READING = "reading prompts"
WRITING = "writing"
BACKWARD = "backward"


class _WatchedRun(Run):
    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self.device = device_of(settings)
        self.phase: str | None = None
        self.times = defaultdict[tuple[str, str], list[float]](list)
        self._open: set[str] = set()
        self.patches = contextlib.ExitStack()

    def _timed(self, part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if part in self._open:  # One linear layer may call another.
            return function(*arguments)
        self._open.add(part)
        start = clock(self.device)
        result = function(*arguments)
        self._open.remove(part)
        if self.phase:
            self.times[self.phase, part].append(clock(self.device) - start)
        return result

    def _watch(self, owner: Any, name: str, part: str) -> None:
        function = getattr(owner, name)
        self.patches.enter_context(patch.object(owner, name, lambda *given: self._timed(part, function, *given)))

    def _pass(self, phase: str, function: Callable[..., Any], *arguments: Any) -> Any:
        # A training job ends by scoring one example, which is no part of it.
        self.phase = phase if self.system and self.system.training == self.settings.trains else None
        return self._timed("pass", function, *arguments)

    def load_method(self) -> None:
        super().load_method()
        system: Any = self.system
        if not self.settings.trains:  # Its check of the fused layers is no part of the job.
            system.optimize_for_inference()
        logits = system.runner.logits
        backward = system.manual_backward
        system.runner.logits = lambda layout, wanted: self._pass(
            WRITING if isinstance(layout, RowLayout) else READING, logits, layout, wanted
        )
        system.manual_backward = lambda loss: self._pass(BACKWARD, backward, loss)
        for layout in (TreeLayout, RowLayout):
            self._watch(layout, "attend", "attention")
        for name in ("forward", "backward"):
            self._watch(LowRank, name, "linear")
        self._watch(nn.Linear, "__call__", "linear")
        for name in ("__call__", "add", "multiply"):
            self._watch(FusedLinear, name, "linear")


def breakdown(settings: RunSettings) -> list[list[str]]:
    """Rows under HEADER, in shares of the job. Going backward, attention and the output layer are part of the rest."""
    with TemporaryDirectory() as folder, contextlib.chdir(folder), (run := _WatchedRun(settings)).patches:
        total = job_seconds(run.carry_out())
    rows = []
    outside = total
    for phase in (READING, WRITING, BACKWARD):
        if passes := run.times[phase, "pass"]:
            linear, attention = (sum(run.times[phase, part]) for part in ("linear", "attention"))
            shares = (f"{seconds / total:.0%}" for seconds in (linear, attention, sum(passes) - linear - attention))
            rows.append([phase, str(len(passes)), f"{sum(passes):.1f}", *shares])
            outside -= sum(passes)
    return [*rows, ["outside the model", "", f"{outside:.1f}", "", "", f"{outside / total:.0%}"]]
