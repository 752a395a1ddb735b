"""New splits of whole bundles: the paper's 8:1:1, and a cold one."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from scipy.sparse import block_array
from scipy.sparse.csgraph import connected_components

from datamodules.catalogue import incidence_of
from datamodules.hashing import stable_hash

Bundles = Mapping[str, np.ndarray]
HELD_OUT_SHARE = 0.2
LARGEST_COMPONENT = 0.05
LEAST_TRAINING_SHARE = 0.4


def _halved(held: list[str], train: list[str]) -> dict[str, str]:
    return dict.fromkeys(train, "train") | dict.fromkeys(held[::2], "test") | dict.fromkeys(held[1::2], "validation")


def _shuffled(bundles: Bundles, seed: int) -> list[str]:
    return sorted(bundles, key=lambda name: stable_hash(name, seed))


def random_split(bundles: Bundles, seed: int) -> dict[str, str]:
    order = _shuffled(bundles, seed)
    held = max(2, round(HELD_OUT_SHARE * len(bundles)))
    return _halved(order[:held], order[held:])


def cold_split(bundles: Bundles, items: int, seed: int) -> dict[str, str]:
    """No held-out bundle shares an item with a training bundle. Bundles that would are in no split.

    Small connected components are held out whole, which drops nothing. If they are too few, bundles of
    rare items follow, for as long as enough training bundles remain.
    """
    order = _shuffled(bundles, seed)
    matrix = incidence_of([bundles[name] for name in order], items)
    component = connected_components(block_array([[None, matrix], [matrix.T, None]]))[1][: len(order)]
    sizes = Counter(component.tolist())
    wanted = max(2, HELD_OUT_SHARE * len(order))
    small = [part for part, size in sizes.items() if size <= max(1, LARGEST_COMPONENT * len(order))]
    # `sizes` meets large components first, so they are shuffled on their own.
    small.sort(key=lambda part: stable_hash(f"component/{part}", seed))
    taken = np.searchsorted(np.cumsum([sizes[part] for part in small]), wanted) + 1
    held = np.isin(component, small[:taken])

    touched = held.copy()
    by_item = matrix.T.tocsr()
    count = int(held.sum())
    left = len(order) - count
    for row in np.argsort(matrix @ matrix.sum(0), kind="stable"):
        if count >= wanted:
            break
        neighbours = np.unique(by_item[bundles[order[row]]].indices)
        lost = int((~touched[neighbours]).sum())
        if not held[row] and left - lost >= LEAST_TRAINING_SHARE * len(order):
            held[row] = True
            touched[neighbours] = True
            count = count + 1
            left = left - lost
    return _halved([order[row] for row in np.flatnonzero(held)], [order[row] for row in np.flatnonzero(~touched)])
