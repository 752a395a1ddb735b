"""A task's metrics as a torchmetrics object, for validation during training."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

import torch
from torch import Tensor
from torchmetrics import Metric

from benchmarks.scoring.measure import Measure
from datamodules.samples import Sample


class TaskMetric(Metric):
    totals: Tensor

    def __init__(self, measure: Measure) -> None:
        super().__init__()
        self.measure = measure
        self.add_state("totals", torch.zeros(measure.size, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, samples: Sequence[Sample]) -> None:
        self.totals += self.totals.new_tensor(
            sum(self.measure.counts(list(group)) for _, group in groupby(samples, itemgetter("group")))
        )

    def compute(self) -> dict[str, Tensor]:
        return {name: torch.tensor(value) for name, value in self.measure.values(self.totals.cpu().numpy()).items()}
