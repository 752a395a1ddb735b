"""Metrics of written text."""

import re
from decimal import Decimal

from benchmarks.scoring.metrics.base import Metric
from datamodules.samples import Sample
from datamodules.settings import TaskSettings
from datamodules.text import flat_text, tokens

RUN_WORDS = 4
NUMBER = re.compile(r"[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]+)?|[0-9]+(?:\.[0-9]+)?")


class Rouge(Metric):
    names = ("rouge1", "rougeL")
    formats = ("text",)

    def __init__(self, task: TaskSettings) -> None:
        from rouge_score.rouge_scorer import RougeScorer

        super().__init__(task)
        self._scorer = RougeScorer(list(self.names), tokenizer=self)

    def tokenize(self, text: str) -> list[str]:
        return tokens(text)

    def counts(self, sample: Sample) -> list[float]:
        scores = self._scorer.score(sample["target"], sample["prediction"])
        return [*(scores[name].fmeasure for name in self.names), 1]


class InventedNumbers(Metric):
    """Gives the share of outputs that state a number which no input field holds."""

    names = ("invented_numbers",)
    formats = ("text",)
    higher_is_better = False

    def value(self, sample: Sample) -> float:
        given = " ".join(map(flat_text, sample["inputs"].values()))
        return not _numbers(sample["prediction"]) <= _numbers(given)


def _runs(text: str) -> list[tuple[str, ...]]:
    words = tokens(text)
    return [tuple(words[start : start + RUN_WORDS]) for start in range(len(words) - RUN_WORDS + 1)]


class Repetition(Metric):
    """Gives the share of outputs in which a run of words comes twice."""

    names = ("repeating",)
    formats = ("text",)
    higher_is_better = False

    def value(self, sample: Sample) -> float:
        runs = _runs(sample["prediction"])
        return len(set(runs)) < len(runs)


class Copying(Metric):
    """Gives the share of all output words that lie in a run which an input field also holds."""

    names = ("copied",)
    formats = ("text",)
    higher_is_better = False

    def counts(self, sample: Sample) -> list[float]:
        given = {run for value in sample["inputs"].values() for run in _runs(flat_text(value))}
        starts = [start for start, run in enumerate(_runs(sample["prediction"])) if run in given]
        return [len({start + step for start in starts for step in range(RUN_WORDS)}), len(tokens(sample["prediction"]))]


def _numbers(text: str) -> set[Decimal]:
    return {Decimal(number.replace(",", "")) for number in NUMBER.findall(text)}
