"""Questions about items, with only some of their candidates."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from datamodules.examples import Example

START = "start_scores"
"""The field that holds, for each candidate, the score to which the model's own is added."""


def only(example: Example, places: Sequence[int]) -> Example:
    """Keeps the candidates at these places, in that order."""
    keys = example.fields.keys() & {"candidates", "candidate_ids", START}
    kept = {key: [example.fields[key][place] for place in places] for key in keys}
    return replace(example, fields=example.fields | kept)


def eased(example: Example, progress: float, seed: int) -> Example:
    """Keeps the target among two candidates at a `progress` of 0, and among all of them at 1.

    The number grows by a constant factor, so that most steps go to the short questions.
    """
    ids = example.fields["candidate_ids"]
    if progress >= 1 or len(ids) <= 2:
        return example
    count = round(2 * (len(ids) / 2) ** progress)
    target = ids.index(example.target)
    others = [place for place in range(len(ids)) if place != target]
    random = Random(f"{seed}/{example.id}")
    return only(example, random.sample([target, *random.sample(others, count - 1)], count))
