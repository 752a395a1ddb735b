"""From choices between two outputs to win rates, their intervals and a paired verdict."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

from benchmarks.scoring.compare import LEVEL
from benchmarks.scoring.statistics import estimates, holm, paired

PEOPLE = "people"


class Vote(NamedTuple):
    system: str
    against: str
    id: str
    group: str
    share: float
    """It is 1 if `system` wrote the better text, 0 if `against` did, and a half for a tie."""


Shares = dict[tuple[str, str], dict[tuple[str, str], float]]
"""By pair of systems, and then by an example's group and id, the mean of its votes."""


def shares_of(votes: Iterable[Vote]) -> Shares:
    found = defaultdict[tuple[str, str], defaultdict[tuple[str, str], list[float]]](lambda: defaultdict(list))
    for vote in votes:
        found[vote.system, vote.against][vote.group, vote.id].append(vote.share)
    return {pair: {key: mean(shares) for key, shares in rows.items()} for pair, rows in found.items()}


def _rate(totals: np.ndarray) -> np.ndarray:
    return totals[..., 0] / totals[..., 1]


def _counts(shares: Mapping[tuple[str, str], float]) -> np.ndarray:
    """Gives a row per group: its wins and its examples."""
    groups = defaultdict[str, np.ndarray](lambda: np.zeros(2))
    for (group, _), share in shares.items():
        groups[group] += [share, 1]
    return np.array([groups[group] for group in sorted(groups)])


def win_rate_rows(shares: Shares, rated_by: str, people: Shares | None = None) -> Iterator[dict[str, Any]]:
    """The test swaps the two systems within groups, and the pairs are one family for Holm's correction."""
    wins = {pair: _counts(rows) for pair, rows in shares.items()}
    losses = {pair: np.stack([counts[:, 1] - counts[:, 0], counts[:, 1]], 1) for pair, counts in wins.items()}
    p_values = holm([paired(losses[pair], wins[pair], _rate)[1] for pair in shares])
    for (pair, rows), p_value in zip(shares.items(), p_values, strict=True):
        rate = estimates(wins[pair], lambda totals: {"rate": _rate(totals)})["rate"]
        theirs = (people or {}).get(pair, {})
        agree = [np.sign(rows[key] - 0.5) == np.sign(theirs[key] - 0.5) for key in rows.keys() & theirs.keys()]
        yield {
            "system": pair[0],
            "against": pair[1],
            "rated by": rated_by,
            "examples": len(rows),
            "ties": sum(share == 0.5 for share in rows.values()),
            "win rate": rate,
            "p (Holm)": p_value,
            "verdict": "cannot tell" if p_value > LEVEL else "better" if rate["value"] > 0.5 else "worse",
            "agrees with people": f"{np.mean(agree):.0%} of {len(agree):,}" if agree else None,
        }
