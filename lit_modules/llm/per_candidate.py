"""`per-candidate`: each candidate is a branch after the shared context, and ends in a yes or a no."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from datamodules.examples import Example
from datamodules.task import Task
from lit_modules.engine.encode import Encoded
from lit_modules.engine.tree import shared_length
from lit_modules.llm.hybrid import HybridModel
from lit_modules.objectives import candidate_loss
from lit_modules.system import Answer


def alone(example: Example, place: int) -> Example:
    return replace(
        example, fields=example.fields | {key: [example.fields[key][place]] for key in ("candidates", "candidate_ids")}
    )


def _tree_size(branches: Sequence[Encoded]) -> int:
    trunk = shared_length(min(branch.tokens for branch in branches), max(branch.tokens for branch in branches))
    return trunk + sum(len(branch.tokens) - trunk for branch in branches)


class PerCandidate(HybridModel):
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
            (example, prompts, score + self._affinity(example))
            for (example, prompts), score in zip(pack, scores, strict=True)
        ]

    def _affinity(self, example: Example) -> Tensor | float:
        rows = (self.task.catalogue.rows(example.fields[key]) for key in ("context_ids", "candidate_ids"))
        return self.fusion.closeness(*rows) if self.fusion else 0.0

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        shard, counts = self.share_of(len(examples))
        for pack in self._scored([examples[number] for number in shard]):
            losses = [candidate_loss(example, scores) for example, _, scores in pack]
            yield torch.stack(losses).sum() * counts / len(examples)
            del pack, losses  # Else their graph would last through the next pack's forward pass.

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        answers = []
        for pack in self._scored(examples):
            for example, branches, scores in pack:
                answer = Answer.scored(task, example, scores.log_softmax(0).tolist())
                answer.prompt = branches[int(scores.argmax())].text
                answer.prompt_tokens = _tree_size(branches)
                answer.prompt_cut = any(branch.was_cut for branch in branches)
                answers.append(answer)
            self.on_progress(len(pack))
        return answers

    def asked_about(self, example: Example, item: str) -> tuple[Example, str]:
        return alone(example, example.fields["candidate_ids"].index(item)), "Yes"
