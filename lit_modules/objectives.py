"""What training minimises, whatever the model."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from datamodules.examples import Example


def token_weights(examples: Sequence[Example], lengths: Sequence[int]) -> list[float]:
    """Gives the weight of each example's answer tokens in a step's loss.

    The loss is the mean over a task's tokens. In a mix each task counts by its share of the examples,
    so that long answers do not drown short ones.
    """
    rows = Counter(example.task for example in examples)
    tokens = Counter[str]()
    for example, length in zip(examples, lengths, strict=True):
        tokens[example.task] += length
    return [rows[example.task] / len(examples) / max(1, tokens[example.task]) for example in examples]


def candidate_loss(example: Example, scores: Tensor) -> Tensor:
    """Gives the cross-entropy of the target under a softmax over the question's candidates."""
    return -scores.log_softmax(0)[example.fields["candidate_ids"].index(example.target)]
