"""Questions about the whole catalogue. They list no candidates, and an answer holds only the top of its ranking."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from datamodules.catalogue import Catalogue
from datamodules.examples import Example

TOP = 20
"""An answer holds so many items, which is as far as any metric looks."""


def is_unlisted(example: Example) -> bool:
    return example.fields.get("candidate_ids") == []


def best_items(catalogue: Catalogue, context: Sequence[int] | np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """Gives the items with the highest scores, best first. The given items take part only if they can be answers."""
    if not catalogue.repeats:
        scores = scores.astype(np.result_type(scores, np.float32))
        scores[context] = -np.inf
    scores = scores[catalogue.tie_order]
    count = min(count, len(scores))
    least = np.partition(scores, -count)[-count]
    # A score that is no number stays in, so that the answer reports it.
    places = np.flatnonzero(~(scores < least) & (scores != -np.inf))
    return catalogue.tie_order[places[np.argsort(-scores[places], kind="stable")[:count]]]


def with_candidates(catalogue: Catalogue, example: Example, items: Sequence[int] | np.ndarray) -> Example:
    offered = {
        "candidates": [catalogue.titles[item] for item in items],
        "candidate_ids": [catalogue.ids[item] for item in items],
    }
    return replace(example, fields=example.fields | offered)


def with_target(catalogue: Catalogue, example: Example) -> Example:
    """Puts the target in the last place of a shortlist that lacks it, since a loss needs it there."""
    ids = example.fields["candidate_ids"]
    if example.target in ids:
        return example
    return with_candidates(catalogue, example, catalogue.rows([*ids[:-1], example.target]))


def narrowed(catalogue: Catalogue, example: Example, scores: np.ndarray) -> tuple[Example, np.ndarray]:
    """From a score for every item, gives the example with its candidates, or else the best items, and their scores."""
    if listed := catalogue.rows(example.fields["candidate_ids"]):
        return example, scores[listed]
    best = best_items(catalogue, catalogue.rows(example.fields["context_ids"]), scores, TOP)
    return with_candidates(catalogue, example, best), scores[best]
