"""Metrics of written text."""

import re
from decimal import Decimal

from benchmarks.scoring.metrics.base import Metric
from datamodules.samples import Sample
from datamodules.settings import TaskSettings
from datamodules.text import flat_text, tokens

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


def _numbers(text: str) -> set[Decimal]:
    return {Decimal(number.replace(",", "")) for number in NUMBER.findall(text)}
