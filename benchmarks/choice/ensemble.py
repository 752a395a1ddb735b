"""A blend or a cascade of finished runs, as a system."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from torch import nn

from benchmarks.runs.folder import RESULTS, Results
from benchmarks.runs.reopen import reopened
from datamodules.examples import Example
from datamodules.hashing import digest_file
from datamodules.module import Step
from datamodules.section import Use
from datamodules.task import Task
from lit_modules.answer import Answer
from lit_modules.classic.schema import Schema
from lit_modules.ensembles import Rule
from lit_modules.settings import SystemSettings
from lit_modules.standalone.predictor import describe
from lit_modules.system import System

BLEND = "The members' log-probabilities, or their grades, are summed with the weights {weights}."
CASCADE = "The first member answers, unless its answer's probability is below {cut:.4g}. Then the second does."


class EnsembleSettings(SystemSettings):
    members: Annotated[list[str], Use.INPUT] = []
    """Their run folders."""
    member_weights: Annotated[list[float], Use.SAMPLES] = []
    unsure_below: Annotated[float | None, Use.SAMPLES] = None
    log_odds: Annotated[float | None, Use.SAMPLES] = None
    """A blend's threshold, for a task with a positive label."""


def _answers(member: System, examples: Sequence[Example]) -> list[Answer]:
    """The last decoding is the one that `predict` gives."""
    return list(map(Answer.of, member.predict_step(Step(0, list(examples)))[-len(examples) :]))


class Ensemble(System):
    Settings = EnsembleSettings
    settings: EnsembleSettings
    needs_model = False
    ranks_catalogue = True

    def __init__(self, name: str, settings: EnsembleSettings, tasks: Mapping[str, Task]) -> None:
        super().__init__(name, settings, tasks)
        self.runs = list(map(Results, settings.members))
        self.rule = Rule(settings.member_weights, settings.unsure_below)
        self.thresholds = dict.fromkeys(tasks, settings.log_odds)

    def inputs(self) -> dict[str, Any]:
        return {"member_hashes": [digest_file(run.folder / RESULTS) for run in self.runs]}

    def prepare(self, pretrained: None) -> None:
        self.members = list(map(reopened, self.runs))
        self._registered = nn.ModuleList(self.members)  # A Trainer then moves them to its device.
        # The first member lists the candidates, and a language model would be slow at ordering that many.
        ranks_all = self.members[0].ranks_catalogue and not any(run.settings.needs_model for run in self.runs)
        vars(self)["ranks_catalogue"] = ranks_all

    def named_members(self) -> dict[str, tuple[Results, System]]:
        return {run.folder.name: (run, member) for run, member in zip(self.runs, self.members, strict=True)}

    def optimize_for_inference(self) -> None:
        for member in self.members:
            member.optimize_for_inference()

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        for member in self.members:
            member.describe_items(member.only_task(), examples, must_have_photos=False)
        self.on_progress(len(examples))
        return self.rule.answer([partial(_answers, member) for member in self.members], examples)

    def loaders(self) -> set[str]:
        each = [member.loaders() for member in self.members]
        return {"ensemble"}.union(*each) if all(each) else set()

    def export(self, folder: Path) -> None:
        schema = Schema.of(self.only_task().settings)
        describe(folder, "ensemble", schema, members=list(self.named_members()), **self.rule._asdict())

    def usage(self) -> str:
        if self.rule.unsure_below is not None:
            return CASCADE.format(cut=self.rule.unsure_below)
        return BLEND.format(weights=", ".join(f"{weight:.4g}" for weight in self.rule.weights))
