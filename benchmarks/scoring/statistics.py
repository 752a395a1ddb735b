"""Intervals and paired tests. Both take counts with a row per group, and resample whole groups."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtrit

from benchmarks.scoring.metrics.base import Values
from datamodules.errors import UserError
from datamodules.samples import Estimate

RESAMPLES = 2000
PERMUTATIONS = 10_000
Counts: TypeAlias = np.ndarray | csr_array
Bounds = tuple[float, float]
SHARE = (0, 1)


def _in_blocks(draws: int, counts: Counts) -> Iterator[int]:
    """Splits the draws, so that no matrix of draws by groups, or by counts, outgrows a few megabytes."""
    block = max(1, 2**20 // max(counts.shape))
    return (min(block, draws - start) for start in range(0, draws, block))


def _resampled(counts: Counts) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    groups = counts.shape[0]
    for size in _in_blocks(RESAMPLES, counts):
        drawn = random.integers(groups, size=(size, groups)) + groups * np.arange(size)[:, None]
        yield np.bincount(drawn.ravel(), minlength=size * groups).reshape(size, groups) @ counts


def quantile(groups: int) -> float:
    return float(stdtrit(max(groups - 1, 1), 0.975))


def _variance(resamples: np.ndarray, groups: int) -> float:
    return float(resamples.var()) * groups / max(groups - 1, 1)


def estimates(
    counts: Counts, values: Callable[[np.ndarray], Values], bounds: Mapping[str, Bounds] | None = None
) -> dict[str, Estimate]:
    """Gives each metric with an interval from the bootstrap's variance. A metric without `bounds` is a share."""
    groups = counts.shape[0]
    blocks = list(map(values, _resampled(counts)))
    result = {}
    for name, total in values(counts.sum(0)).items():
        value = float(total)
        variance = _variance(np.concatenate([block[name] for block in blocks]), groups)
        lowest, highest = (bounds or {}).get(name, SHARE)
        if (lowest, highest) == SHARE and not 0 <= round(value, 9) <= 1:
            raise UserError(f"The metric '{name}' is {value:g}, outside 0 to 1. Give its class `bounds`.")
        if (lowest, highest) == SHARE:
            middle, half = _wilson(value, variance, groups)
        else:
            middle = value
            half = quantile(groups) * variance**0.5
        low = min(value, max(float(lowest), middle - half))
        high = max(value, min(float(highest), middle + half))
        result[name] = Estimate(value=value, low=low, high=high)
    return result


def _wilson(share: float, variance: float, groups: int) -> tuple[float, float]:
    """Gives the middle and half width of Wilson's interval, for as many independent trials as have this variance.

    Percentile intervals are too narrow for a few dozen groups, and have no width when all groups agree.
    """
    trials = share * (1 - share) / variance if variance > 1e-18 and 0 < share < 1 else groups
    spread = quantile(groups) ** 2 / trials
    return (share + spread / 2) / (1 + spread), (spread * share * (1 - share) + spread**2 / 4) ** 0.5 / (1 + spread)


def paired(
    first: Counts, second: Counts, metric: Callable[[np.ndarray], np.ndarray], bounds: Bounds = SHARE
) -> tuple[Estimate, float]:
    """Gives how far `second` is above `first`, and the two-sided p-value from swapping the systems within groups."""
    groups = first.shape[0]
    first_total = first.sum(0)
    second_total = second.sum(0)
    difference = float(metric(second_total) - metric(first_total))
    # The draws are seeded, so both get the same.
    both = [np.concatenate(list(map(metric, _resampled(counts)))) for counts in (first, second)]
    half = quantile(groups) * _variance(both[1] - both[0], groups) ** 0.5

    random = np.random.default_rng(1)
    as_large = 0
    gaps = second - first
    for size in _in_blocks(PERMUTATIONS, first):
        moved = random.integers(2, size=(size, groups)).astype(float) @ gaps
        swapped = metric(second_total - moved) - metric(first_total + moved)
        as_large += int((np.abs(swapped) >= abs(difference) - 1e-12).sum())
    widest = float(bounds[1] - bounds[0])
    estimate = Estimate(value=difference, low=max(-widest, difference - half), high=min(widest, difference + half))
    return estimate, (as_large + 1) / (PERMUTATIONS + 1)


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(p_values), 0, -1))
    return np.minimum(adjusted, 1).tolist()
