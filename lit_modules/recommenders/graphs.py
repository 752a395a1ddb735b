"""Sparse graphs of what is bought with what. An item keeps only its strongest edges."""

from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from datamodules.purchases import Purchases

DECAY = 0.6
"""The weight of an order beside that of the next one."""
MAX_EDGES = 200
MAX_BASKET = 200
"""Only the latest purchases of a longer basket count, since its pairs grow with the square of its length."""
MAX_LAG = 5
"""Orders that lie further apart are no transition."""
FACTORS = 64
BLOCK_ROWS = 512


def strongest(matrix: csr_array, count: int) -> csr_array:
    """Sets all but the largest entries of each row to zero, in place."""
    for start, stop in pairwise(matrix.indptr.tolist()):
        if stop - start > count:
            row = matrix.data[start:stop]
            row[row.argpartition(-count)[:-count]] = 0
    matrix.eliminate_zeros()
    return matrix


def pruned_product(left: csr_array, right: csr_array, count: int = MAX_EDGES) -> csr_array:
    """Multiplies a block of rows at a time, so that the whole product never exists. It leaves out the diagonal."""
    blocks = []
    for start in range(0, left.shape[0], BLOCK_ROWS):
        block = left[start : start + BLOCK_ROWS] @ right
        rows = np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))
        block.data[block.indices == start + rows] = 0
        blocks.append(strongest(block, count).copy())
    return vstack(blocks, format="csr")


def scaled_rows(matrix: csr_array, power: float = 1) -> csr_array:
    """Divides each row by a power of its sum."""
    return csr_array(diags_array(np.maximum(matrix.sum(1), np.float32(1e-9)) ** -power) @ matrix)


def _incidence(rows: np.ndarray, items: np.ndarray, item_count: int) -> csr_array:
    """Gives a row per basket or order, in which long ones and popular items weigh less."""
    shape = (rows.max(initial=0) + 1, item_count)
    matrix = csr_array((np.ones(len(rows), dtype=bool), (rows, items)), shape=shape).astype(np.float32)
    return csr_array(scaled_rows(matrix, 0.5) @ diags_array(np.maximum(matrix.sum(0), 1) ** -0.5))


def co_occurrence(purchases: Purchases, item_count: int) -> csr_array:
    """Links the items that share a basket."""
    purchases = purchases.latest(MAX_BASKET)
    baskets = _incidence(purchases.baskets, purchases.items, item_count)
    return pruned_product(baskets.T.tocsr(), baskets)


def transitions(purchases: Purchases, item_count: int) -> csr_array:
    """Links an item to those of the same user's next few orders, the nearest most strongly."""
    purchases = purchases.latest(MAX_BASKET)
    orders = _incidence(purchases.starts_order.cumsum() - 1, purchases.items, item_count)
    earlier, lags = np.nonzero(purchases.ages[purchases.starts_order, None] > np.arange(MAX_LAG))
    follows = csr_array((np.float32(DECAY) ** lags, (earlier, earlier + lags + 1)), shape=(orders.shape[0],) * 2)
    return pruned_product(orders.T.tocsr(), follows.astype(np.float32) @ orders)


def memberships(purchases: Purchases, item_count: int) -> tuple[csr_array, csr_array]:
    """Gives the items of each basket, and the baskets of each item. A popular item keeps its shortest baskets."""
    purchases = purchases.latest(MAX_BASKET)
    baskets = _incidence(purchases.baskets, purchases.items, item_count).sign()
    return baskets, strongest(scaled_rows(baskets, 0.5).T.tocsr(), MAX_EDGES)


def factors(purchases: Purchases, item_count: int) -> np.ndarray:
    """Gives each item's leading singular vectors. They link items that lie too many hops apart for a pruned graph."""
    from sklearn.utils.extmath import randomized_svd

    baskets = _incidence(purchases.baskets, purchases.items, item_count)
    _, values, vectors = randomized_svd(baskets, min(FACTORS, *baskets.shape), n_iter=4, random_state=0)
    return vectors.T * values
