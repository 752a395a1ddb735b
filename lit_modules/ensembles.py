"""Several systems as one: a blend of their scores, or a cascade that asks the second only where the first is unsure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from datamodules.examples import Example
from lit_modules.answer import Answer

Member = Callable[[Sequence[Example]], list[Answer]]


def score_table(scores: Sequence[Mapping[str, float]]) -> tuple[list[str], np.ndarray]:
    """Gives the options, and a row for each system. An option that one does not list gets its lowest score."""
    options = list(dict.fromkeys(option for listed in scores for option in listed))
    lowest = [min(listed.values()) for listed in scores]
    rows = [[listed.get(option, floor) for option in options] for listed, floor in zip(scores, lowest, strict=True)]
    return options, np.array(rows)


def _weighted(answers: Sequence[Answer], weights: Sequence[float]) -> dict[str, float]:
    options, table = score_table([answer.scores or {} for answer in answers])
    return dict(zip(options, log_softmax(np.array(weights) @ table).tolist(), strict=True))


class Rule(NamedTuple):
    weights: Sequence[float]
    """What each member's scores, or its grades, are multiplied by."""
    unsure_below: float | None = None
    """In a cascade, the first member's confidence below which the second answers."""

    def answer(self, members: Sequence[Member], examples: Sequence[Example]) -> list[Answer]:
        first = members[0](examples)
        # Against a whole catalogue, the first member's answers bring the candidates.
        asked = [answer.example for answer in first]
        if self.unsure_below is None:
            return list(map(self._blended, zip(first, *(member(asked) for member in members[1:]), strict=True)))
        unsure = [row for row, answer in enumerate(first) if (answer.confidence or 0) < self.unsure_below]
        # Tokens set a server's price, so only the second member's count.
        answers = [replace(self._scaled(answer, 0), prompt_tokens=0, output_tokens=0) for answer in first]
        for row, answer in zip(unsure, members[1]([asked[row] for row in unsure]) if unsure else [], strict=True):
            answers[row] = self._scaled(answer, 1)
        return answers

    def _scaled(self, answer: Answer, member: int) -> Answer:
        """Puts the confidences of both members on one scale."""
        return replace(answer, scores=_weighted([answer], [self.weights[member]]) if answer.scores else None)

    def _blended(self, answers: Sequence[Answer]) -> Answer:
        first = answers[0]
        if not first.scores:
            return Answer(first.example, float(np.dot(self.weights, [answer.prediction for answer in answers])))
        scores = _weighted(answers, self.weights)
        ranking = sorted(scores, key=lambda option: -scores[option])
        return Answer(first.example, ranking if isinstance(first.prediction, list) else ranking[0], scores=scores)
