"""The loss of the linear and the boosted ranker: the cross-entropy of a softmax over each question's candidates."""

import numpy as np


class CandidateSoftmax:
    def __init__(self, labels: np.ndarray, sizes: np.ndarray, offsets: np.ndarray | float = 0) -> None:
        """Questions take `sizes` rows each. A sampled row's offset is the logarithm of how many it stands for."""
        self.labels = labels
        self.sizes = sizes
        self.offsets = offsets
        self.starts = sizes.cumsum() - sizes
        self.weights = self._per_question(np.add, labels)

    def _per_question(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return np.repeat(operation.reduceat(values, self.starts), self.sizes)

    def __call__(self, scores: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Gives the summed loss, and its first and second derivative by each score."""
        shifted = scores + self.offsets
        shifted -= self._per_question(np.maximum, shifted)
        powers = np.exp(shifted)
        totals = self._per_question(np.add, powers)
        shares = powers / totals
        loss = self.labels @ (np.log(totals) - shifted)
        return loss, self.weights * shares - self.labels, self.weights * shares * (1 - shares)
