"""From the scores of items to losses and answers."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from datamodules.catalogue import Catalogue
from datamodules.hashing import draw
from lit_modules.recommenders.questions import Question


def target_flags(questions: Sequence[Question]) -> np.ndarray:
    return np.concatenate([question.candidates == question.target for question in questions])


def log_softmax(scores: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Normalises each question's scores, which begin at its entry of `starts`."""
    sizes = np.diff(starts)
    shifted = scores - np.repeat(np.maximum.reduceat(scores, starts[:-1]), sizes)
    return shifted - np.repeat(np.log(np.add.reduceat(np.exp(shifted), starts[:-1])), sizes)


@lru_cache(maxsize=1)
def _tie_order(catalogue: Catalogue) -> np.ndarray:
    return np.argsort([draw(title, 0) for title in catalogue.titles], kind="stable")


def best_items(catalogue: Catalogue, context: Sequence[int] | np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """Gives the items with the highest scores, best first. A hash of the titles breaks ties."""
    order = _tie_order(catalogue)
    if not catalogue.repeats:
        scores = scores.astype(np.result_type(scores, np.float32))
        scores[context] = -np.inf
    scores = scores[order]
    count = min(count, len(scores))
    least = np.partition(scores, -count)[-count]
    places = np.flatnonzero((scores >= least) & (scores > -np.inf))
    return order[places[np.argsort(-scores[places], kind="stable")[:count]]]
