"""Further metrics, through the `evaluate` library."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scoring.metrics import NAMES
from benchmarks.scoring.statistics import quantile
from datamodules.errors import UserError, first_line
from datamodules.hashing import stable_hash
from datamodules.samples import Estimate

BLOCKS = 10
Row = tuple[str, Any, Any]
"""A group, a prediction and a target."""


class ExtraMetric:
    def __init__(self, name: str, labels: Sequence[str]) -> None:
        import evaluate

        self.name = name
        self.labels = list(labels)
        try:
            self.metric = evaluate.load(name, keep_in_memory=True)
        except Exception as error:  # The metric is another's code, and may raise anything.
            raise UserError(
                f"Cannot load the metric '{name}': {first_line(error)}\n"
                "Give extra_metrics the path of a metric's folder, or a name on the hub if you are online."
            ) from error

    def values(self, rows: Sequence[Row]) -> dict[str, float]:
        _, predictions, targets = map(list, zip(*rows, strict=True))
        features = self.metric.features
        wanted = (features[0] if isinstance(features, list) else features)["predictions"]
        if getattr(wanted, "dtype", "").startswith(("int", "float")):
            number = {label: place for place, label in enumerate(self.labels)}
            predictions, targets = (
                [value if isinstance(value, Real) else number.get(value, -1) for value in side]
                for side in (predictions, targets)
            )
        try:
            scores = self.metric.compute(
                predictions=[p if p is not None else "" for p in predictions], references=targets
            )
        except Exception as error:
            raise UserError(
                f"The metric '{self.name}' cannot score this task: {first_line(error)}\nRemove it from extra_metrics."
            ) from error
        stem = Path(self.name).stem
        return {
            f"{stem}/{key}" if key in NAMES or key == "score" else key: float(value)
            for key, value in scores.items()
            if isinstance(value, Real)
        }

    def estimates(self, rows: Sequence[Row]) -> dict[str, Estimate]:
        """With a jackknife over blocks of groups, since such a metric is too slow to compute 2,000 times."""
        groups = sorted({row[0] for row in rows}, key=lambda group: stable_hash(group, 0))
        block_of = {group: place % BLOCKS for place, group in enumerate(groups)}
        blocks = min(BLOCKS, len(groups))
        partial = [self.values([row for row in rows if block_of[row[0]] != block] or rows) for block in range(blocks)]
        result = {}
        for name, value in self.values(rows).items():
            half = quantile(blocks) * float(np.std([values[name] for values in partial])) * (blocks - 1) ** 0.5
            result[name] = Estimate(value=value, low=value - half, high=value + half)
        return result
