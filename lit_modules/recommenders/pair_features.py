"""The features of the boosted ranker: the linear ranker's, and those from the items' vectors."""

from collections.abc import Sequence

import numpy as np
import xxhash
from scipy.sparse import csr_array, diags_array

from datamodules.catalogue import Catalogue
from datamodules.purchases import Purchases
from lit_modules.recommenders import graphs
from lit_modules.recommenders.evidence import Columns, Evidence, signal_columns
from lit_modules.recommenders.linear_model import LinearModel
from lit_modules.recommenders.questions import Question, context_weights
from lit_modules.recommenders.signals import Graph, Pairs, Signal, SimilarBaskets, Vectors

WIDTH = 192
COARSE_WIDTH = 16
"""So few principal components hold little more than the kind of product."""
NEIGHBOURS = 20
FIRST_HOPS = 50
MAX_CELL = 16_384
"""Neighbours are sought among so many similar items at most, so that the cost does not grow with the square."""


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9)


def principal_components(rows: np.ndarray, count: int) -> np.ndarray:
    centred = rows - rows.mean(0)
    return centred @ np.linalg.eigh(centred.T @ centred).eigenvectors[:, : -count - 1 : -1]


def _cells(vectors: np.ndarray, items: np.ndarray) -> list[np.ndarray]:
    """Halves the items along their first principal component, until each part is small."""
    if len(items) <= MAX_CELL:
        return [items]
    order = principal_components(vectors[items], 1)[:, 0].argsort(kind="stable")
    return [cell for half in np.array_split(items[order], 2) for cell in _cells(vectors, half)]


def nearest(vectors: np.ndarray) -> csr_array:
    """Gives each item's nearest items, itself among them, with weights that sum to 1."""
    rows = []
    columns = []
    cosines = []
    for cell in _cells(vectors, np.arange(len(vectors))):
        count = min(NEIGHBOURS, len(cell))
        members = vectors[cell]
        for start in range(0, len(cell), graphs.BLOCK_ROWS):
            block = slice(start, start + graphs.BLOCK_ROWS)
            similar = members[block] @ members.T
            places = np.argpartition(similar, -count, axis=1)[:, -count:]
            rows.append(np.repeat(cell[block], count))
            columns.append(cell[places].ravel())
            cosines.append(np.take_along_axis(similar, places, axis=1).ravel())
    # The fourth power lets a near twin outweigh many loose matches.
    weights = np.concatenate(cosines).clip(0) ** 4
    edges = csr_array((weights, (np.concatenate(rows), np.concatenate(columns))), shape=(len(vectors),) * 2)
    return graphs.scaled_rows(edges)


class Space:
    """One modality's vectors, centred and of unit length. A missing vector stays zero."""

    def __init__(self, table: np.ndarray) -> None:
        present = table.any(1)
        components = np.zeros((len(table), min(WIDTH, table.shape[1])), dtype=np.float32)
        components[present] = principal_components(unit_rows(table[present]), WIDTH)
        self.fingerprint = xxhash.xxh3_64_hexdigest(table.tobytes())
        self.vectors = unit_rows(components)
        self.coarse = unit_rows(components[:, :COARSE_WIDTH])
        self.neighbours = nearest(self.vectors)


class PairFeatures:
    """Describes each pair of a question and a candidate, given some purchases."""

    def __init__(
        self, catalogue: Catalogue, purchases: Purchases, spaces: dict[str, Space], linear: LinearModel
    ) -> None:
        self.catalogue = catalogue
        self.spaces = spaces
        self.linear = linear
        self.evidence = Evidence(catalogue, purchases)
        self.signals: dict[str, Signal] = {}
        self.priors: Columns = {}
        together = self.evidence.co_occurrence
        shares = graphs.scaled_rows(together)
        if not catalogue.cold:
            first_hops = graphs.strongest(shares.copy(), FIRST_HOPS)
            self.signals["two_hops"] = Graph(graphs.pruned_product(first_hops, together))
            self.signals["given_share_bought_with"] = Graph(together.sign())
            self.signals["similar_baskets"] = SimilarBaskets(*graphs.memberships(purchases, len(catalogue.ids)))
        if catalogue.histories:  # Bundles often fall into many small components, which no few factors describe.
            factors = unit_rows(graphs.factors(purchases, len(catalogue.ids)))
            self.signals["factors"] = Vectors(factors, factors)
            for name, space in spaces.items():
                smoothed = unit_rows(space.neighbours @ factors)
                self.signals[f"{name}/neighbours_factors"] = Vectors(smoothed, smoothed)
        for name, space in spaces.items():
            # An item's companion is the mean of what it is bought with. Its neighbours' serves for a rare item.
            self._add_space(name, space, shares @ space.vectors)

    def _add_space(self, name: str, space: Space, companions: np.ndarray) -> None:
        neighbours = space.neighbours
        kinds = {}
        if self.catalogue.cold:  # A held-out item has no baskets of its own, so a training item must do without.
            neighbours = graphs.scaled_rows(neighbours - diags_array(neighbours.diagonal()))
        else:
            kinds["companion"] = unit_rows(companions)
        kinds["neighbours_companion"] = unit_rows(neighbours @ companions)
        for kind, vectors in kinds.items():
            self.signals[f"{name}/{kind}_of_given"] = Vectors(vectors, space.vectors)
            self.signals[f"{name}/{kind}_of_candidate"] = Vectors(space.vectors, vectors)
            self.signals[f"{name}/{kind}_of_both"] = Vectors(vectors, vectors)
        self.signals[f"{name}/cosine"] = Vectors(space.vectors, space.vectors)
        self.signals[f"{name}/coarse_cosine"] = Vectors(space.coarse, space.coarse)
        spread = graphs.pruned_product(neighbours, self.evidence.co_occurrence)
        self.signals[f"{name}/neighbours_co_occurrence"] = Graph(graphs.pruned_product(spread, neighbours.T.tocsr()))
        self.priors[f"{name}/neighbours_count"] = np.log1p(neighbours @ self.evidence.counts)

    def columns(self, questions: Sequence[Question]) -> Columns:
        pairs = Pairs.of([question.candidates for question in questions])
        weights = context_weights(self.catalogue, questions)
        columns = self.evidence.columns(questions)
        columns["linear"] = self.linear.of_columns(columns)
        for name, signal in self.signals.items():
            columns |= signal_columns(name, signal, weights, pairs)
        columns |= {name: values[pairs.items] for name, values in self.priors.items()}
        for name, space in self.spaces.items():
            cosines = [space.vectors[question.candidates] @ space.vectors[question.context].T for question in questions]
            columns[f"{name}/largest_cosine"] = np.concatenate([table.max(1) for table in cosines])
            columns[f"{name}/smallest_cosine"] = np.concatenate([table.min(1) for table in cosines])

        # A tree sees one candidate at a time, so it is told how this one stands among the others.
        for name, values in list(columns.items()):
            means = np.add.reduceat(values, pairs.starts[:-1]) / pairs.sizes
            columns[f"{name}/centred"] = values - np.repeat(means, pairs.sizes)
        of_question = {"given_items": [len(question.context) for question in questions]}
        if not self.catalogue.cold:
            of_question["given_count"] = weights["all"] @ self.evidence.priors["count"]
        if self.catalogue.repeats:
            of_question["given_orders"] = [question.order_count for question in questions]
        return columns | {name: np.repeat(values, pairs.sizes) for name, values in of_question.items()}
