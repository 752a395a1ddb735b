"""`per-candidate`: each candidate is a branch after the shared context, and ends in a yes or a no."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.examples import Example
from datamodules.settings import TaskSettings
from datamodules.task import Task
from datamodules.whole_catalogue import is_unlisted, with_candidates
from lit_modules.answer import Answer
from lit_modules.engine.encode import Encoded
from lit_modules.engine.tree import shared_length
from lit_modules.llm.candidates import START, only
from lit_modules.llm.hybrid import HybridModel
from lit_modules.objectives import candidate_loss
from lit_modules.recommenders.recommender import has_ranker
from lit_modules.recommenders.settings import PerCandidateSettings
from lit_modules.settings import SystemSettings

NEGATIVES = 9
"""Of a shortlist, a training question keeps so many besides its target."""


def alone(example: Example, place: int) -> Example:
    return only(example, [place])


def _thinned(example: Example) -> Example:
    """Keeps the target of a shortlist and a sample of the others, whose scores then stand for them all."""
    ids = example.fields["candidate_ids"]
    others = [place for place, id_ in enumerate(ids) if id_ != example.target]
    sample = Random(example.id).sample(others, min(NEGATIVES, len(others)))
    thinned = only(example, [ids.index(example.target), *sample])
    if sample and START in thinned.fields:
        thinned.fields[START][0] -= math.log(len(others) / len(sample))
    return thinned


def _started(example: Example, scores: np.ndarray) -> Example:
    return replace(example, fields=example.fields | {START: scores.tolist()})


def _has_start(settings: SystemSettings) -> bool:
    """A checkpoint goes by what it holds, since the earliest have no record of the setting."""
    return has_ranker(Path(settings.adapter)) if settings.adapter else bool(getattr(settings, "start_from", None))


def _tree_size(branches: Sequence[Encoded]) -> int:
    trunk = shared_length(min(branch.tokens for branch in branches), max(branch.tokens for branch in branches))
    return trunk + sum(len(branch.tokens) - trunk for branch in branches)


class PerCandidate(HybridModel):
    Settings = PerCandidateSettings
    settings: PerCandidateSettings

    def __init__(self, name: str, settings: PerCandidateSettings, tasks: dict[str, Task]) -> None:
        super().__init__(name, settings, tasks)
        self.has_start = _has_start(settings)

    @classmethod
    def more_floors(cls, settings: SystemSettings, task: TaskSettings) -> list[str]:
        return ["boosted"] if _has_start(settings) else super().more_floors(settings, task)

    def stage_hyperparameters(self) -> list[dict[str, Any]]:
        stages = super().stage_hyperparameters()
        if not self.has_start:
            return stages
        # The trees read the encoders' vectors, so even the text stage must bring `features` to evaluation.
        start = {"start": self.first_stage(self.task).inputs(), "features": self.asked.features.model_dump()}
        return [stage | start for stage in stages]

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.has_start:
            self.first_stage(self.task).recommender.save(folder)

    def restore(self, folder: Path) -> None:
        super().restore(folder)
        self.has_start = has_ranker(folder)
        if self.has_start:
            self.first_stage(self.task).restore(folder)

    @cached_property
    def _training_ids(self) -> set[str]:
        return set(self.task.train.column("id"))

    @cached_property
    def _out_of_fold(self) -> dict[str, Example]:
        """In training, the start must be no better than in a test. Else the model would learn to add nothing."""
        scored = self.first_stage(self.task).out_of_fold(list(self.task.train))
        return {example.id: _started(example, scores) for example, scores in scored}

    def _for_loss(self, example: Example) -> Example:
        if self.task.settings.candidates != "all":
            return example
        if example.target in example.fields["candidate_ids"]:
            return _thinned(example)
        # The model could not have mended this miss. A softmax over the target alone teaches it nothing.
        lone = with_candidates(self.task.catalogue, example, self.task.catalogue.rows([example.target]))
        return _started(lone, np.zeros(1))

    def shortlisted(self, task: Task, examples: Sequence[Example]) -> list[Example]:
        """Gives the examples with their candidates, and with the scores to start from if there are any."""
        stage = self.first_stage(task)
        if not self.has_start:
            return (
                [example for example, _ in stage.scored(examples)] if any(map(is_unlisted, examples)) else [*examples]
            )
        trained_on = [example.target is not None and example.id in self._training_ids for example in examples]
        held_out = stage.scored([example for example, known in zip(examples, trained_on, strict=True) if not known])
        return [
            self._out_of_fold[example.id] if known else _started(*next(held_out))
            for example, known in zip(examples, trained_on, strict=True)
        ]

    @staticmethod
    def preview(task: Task, example: Example) -> str:
        return f"{task.prompt(alone(example, example.fields['candidate_ids'].index(example.target))).plain_text()} Yes"

    def _branches(self, example: Example) -> list[Encoded]:
        prompts = [
            self.task.prompt(alone(example, place), self.extra_fields)
            for place in range(len(example.fields["candidates"]))
        ]
        return self.encoded(self.task, prompts, [2] * len(prompts))

    def _scored(self, examples: Sequence[Example]) -> Iterator[list[tuple[Example, list[Encoded], Tensor]]]:
        """Whole questions, about a pack at a time, since a question's softmax needs all of its branches."""
        pack: list[tuple[Example, list[Encoded]]] = []
        size = 0
        for example in examples:
            branches = self._branches(example)
            tokens = _tree_size(branches)
            if pack and size + tokens > self.runner.settings.pack_tokens:
                yield self._margins(pack)
                pack = []
                size = 0
            size += tokens - (shared_length(pack[0][1][0].tokens, branches[0].tokens) if pack else 0)
            pack.append((example, branches))
        yield self._margins(pack)

    def _margins(self, pack: list[tuple[Example, list[Encoded]]]) -> list[tuple[Example, list[Encoded], Tensor]]:
        """The logit of yes less the logit of no."""
        yes, no = self.tokenizer.pieces(("Yes", "No"), True)
        shared = shared_length(yes, no)
        sequences = [branch.tokens + yes[:shared] for _, branches in pack for branch in branches]
        numbers = []
        margins = []
        for done, logits in self.runner.last_logits(sequences, [1] * len(sequences)):
            numbers += done
            margins.append(logits[:, yes[shared]].float() - logits[:, no[shared]].float())
        scores = torch.cat(margins)[self.runner.tensor(numbers).argsort()].split([len(prompts) for _, prompts in pack])
        return [
            (example, prompts, score + self._affinity(example) + score.new_tensor(example.fields.get(START, 0)))
            for (example, prompts), score in zip(pack, scores, strict=True)
        ]

    def _affinity(self, example: Example) -> Tensor | float:
        rows = (self.task.catalogue.rows(example.fields[key]) for key in ("context_ids", "candidate_ids"))
        return self.fusion.closeness(*rows) if self.fusion else 0.0

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        shard, counts = self.share_of(len(examples))
        listed = self.shortlisted(self.task, [examples[number] for number in shard])
        for pack in self._scored(self.paced(list(map(self._for_loss, listed)))):
            losses = [candidate_loss(example, scores) for example, _, scores in pack]
            yield torch.stack(losses).sum() * counts / len(examples)
            del pack, losses  # Else their graph would last through the next pack's forward pass.

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        answers = []
        for pack in self._scored(self.shortlisted(task, examples)):
            for example, branches, scores in pack:
                fields = {key: value for key, value in example.fields.items() if key != START}
                answer = Answer.scored(task, replace(example, fields=fields), scores.log_softmax(0).tolist())
                answer.prompt = branches[int(scores.argmax())].text
                answer.prompt_tokens = _tree_size(branches)
                answer.prompt_cut = any(branch.was_cut for branch in branches)
                answers.append(answer)
            self.on_progress(len(pack))
        return answers

    def asked_about(self, example: Example, item: str) -> tuple[Example, str]:
        return alone(example, example.fields["candidate_ids"].index(item)), "Yes"
