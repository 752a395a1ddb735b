"""Intervals and paired tests. Both take counts with a row per group, and resample whole groups."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtrit

from benchmarks.scoring.metrics import Values

RESAMPLES, PERMUTATIONS = 2000, 10_000
Counts: TypeAlias = np.ndarray | csr_array
Estimate = dict[str, float]
"""`value`, and the `low` and `high` ends of its 95% interval."""


def _in_blocks(draws: int, groups: int) -> Iterator[int]:
    """So that no matrix of draws by groups outgrows a few megabytes."""
    block = max(1, 2**20 // groups)
    return (min(block, draws - start) for start in range(0, draws, block))


def _resampled(counts: Counts) -> np.ndarray:
    random, groups = np.random.default_rng(0), counts.shape[0]
    totals = []
    for size in _in_blocks(RESAMPLES, groups):
        drawn = random.integers(groups, size=(size, groups)) + groups * np.arange(size)[:, None]
        totals.append(np.bincount(drawn.ravel(), minlength=size * groups).reshape(size, groups) @ counts)
    return np.concatenate(totals)


def quantile(groups: int) -> float:
    return float(stdtrit(max(groups - 1, 1), 0.975))


def _variance(resamples: np.ndarray, groups: int) -> float:
    return float(resamples.var()) * groups / max(groups - 1, 1)


def estimates(counts: Counts, values: Callable[[np.ndarray], Values]) -> dict[str, Estimate]:
    """Wilson intervals, for the number of independent trials that would give the bootstrap's variance.

    Percentile intervals are too narrow for a few dozen groups, and have no width when all groups agree.
    """
    groups, resamples = counts.shape[0], values(_resampled(counts))
    result = {}
    for name, total in values(counts.sum(0)).items():
        value, variance = float(total), _variance(resamples[name], groups)
        trials = value * (1 - value) / variance if variance > 1e-18 and 0 < value < 1 else groups
        spread = quantile(groups) ** 2 / trials
        middle = (value + spread / 2) / (1 + spread)
        half = (spread * value * (1 - value) + spread**2 / 4) ** 0.5 / (1 + spread)
        result[name] = {
            "value": value,
            "low": min(value, max(0.0, middle - half)),
            "high": max(value, min(1.0, middle + half)),
        }
    return result


def paired(first: Counts, second: Counts, metric: Callable[[np.ndarray], np.ndarray]) -> tuple[Estimate, float]:
    """How far `second` is above `first`, and the two-sided p-value from swapping the systems within groups."""
    groups, first_total, second_total = first.shape[0], first.sum(0), second.sum(0)
    difference = float(metric(second_total) - metric(first_total))
    both = [_resampled(counts) for counts in (first, second)]  # The draws are seeded, so both get the same.
    half = quantile(groups) * _variance(metric(both[1]) - metric(both[0]), groups) ** 0.5

    random, as_large = np.random.default_rng(1), 0
    gaps = second - first
    for size in _in_blocks(PERMUTATIONS, groups):
        moved = random.integers(2, size=(size, groups)).astype(float) @ gaps
        swapped = metric(second_total - moved) - metric(first_total + moved)
        as_large += int((np.abs(swapped) >= abs(difference) - 1e-12).sum())
    estimate = {"value": difference, "low": max(-1.0, difference - half), "high": min(1.0, difference + half)}
    return estimate, (as_large + 1) / (PERMUTATIONS + 1)


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(p_values), 0, -1))
    return np.minimum(adjusted, 1).tolist()
