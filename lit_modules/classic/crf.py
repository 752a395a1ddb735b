"""A linear-chain conditional random field over BIO tags, for any model that scores each word's tags."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

FORBIDDEN = -1e4
"""The score of what cannot happen. Minus infinity would give gradients that are no numbers."""


class Span(NamedTuple):
    kind: int
    """The number of its type."""
    start: int
    end: int
    """The first word after it."""

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


def tag_numbers(spans: Sequence[Span], length: int) -> list[int]:
    """Gives each word's tag. `O` is 0, and each type has its `B-` and then its `I-`, as in `Tags.tags`."""
    tags = [0] * length
    for kind, start, end in spans:
        tags[start:end] = [2 * kind + 1] + [2 * kind + 2] * (end - start - 1)
    return tags


class Crf(nn.Module):
    """Takes `emissions` as a line of tag scores per word, with rows end to end, and the rows' `lengths` in words."""

    barred: Tensor

    def __init__(self, kinds: int) -> None:
        super().__init__()
        size = 2 * kinds + 1
        # The extra last tag stands for the edges of a row.
        self.transitions = nn.Parameter(torch.zeros(size + 1, size + 1))
        before = torch.arange(size + 1)[:, None]
        after = torch.arange(size + 1)
        is_inside = (after > 0) & (after % 2 == 0)
        self.register_buffer("barred", is_inside & (before != after) & (before != after - 1), persistent=False)

    def _scores(self) -> Tensor:
        return self.transitions.masked_fill(self.barred, FORBIDDEN)

    def loss(self, emissions: Tensor, lengths: Sequence[int], tags: Sequence[Sequence[int]]) -> Tensor:
        """Gives the negative log-likelihood, summed over the rows."""
        scores = self._scores()
        edge = len(scores) - 1
        before = [tag for row in tags for tag in (edge, *row)]
        after = [tag for row in tags for tag in (*row, edge)]
        true = torch.tensor([tag for row in tags for tag in row], device=emissions.device)
        gold = emissions.gather(1, true[:, None]).sum() + scores[before, after].sum()
        forward = _forward(pad_sequence(list(emissions.split(list(lengths))), True), scores)
        return _log_partition(forward, lengths, scores).sum() - gold

    @torch.no_grad()
    def decode(self, emissions: Tensor, lengths: Sequence[int], threshold: float) -> list[list[Span]]:
        """Gives each row's likeliest spans that do not overlap and whose probability is above `threshold`.

        The likeliest sequence of tags would suit a metric of whole rows, but F1 counts spans.
        """
        chosen: list[list[Span]] = [[] for _ in lengths]
        for _, row, span in sorted(self.span_probabilities(emissions, lengths, threshold), reverse=True):
            if not any(map(span.overlaps, chosen[row])):
                chosen[row].append(span)
        return [sorted(spans, key=lambda span: span.start) for spans in chosen]

    @torch.no_grad()
    def span_probabilities(
        self, emissions: Tensor, lengths: Sequence[int], threshold: float
    ) -> list[tuple[float, int, Span]]:
        """Gives the probability, the row and the span, for every span whose probability is above `threshold`."""
        scores = self._scores().double()
        rows = list(emissions.double().split(list(lengths)))
        forward = _forward(pad_sequence(rows, True), scores)
        totals = _log_partition(forward, lengths, scores)
        backward = _forward(pad_sequence([row.flip(0) for row in rows], True), scores.T)
        # From here on there is a line per word again, so that one long row costs no more than its words.
        forward = torch.cat([forward[row, :length] - totals[row] for row, length in enumerate(lengths)])
        backward = torch.cat([backward[row, :length].flip(0) for row, length in enumerate(lengths)])
        places = [(row, word) for row, length in enumerate(lengths) for word in range(length)]
        is_last = torch.tensor([word == lengths[row] - 1 for row, word in places], device=emissions.device)[:, None]

        # For each word and tag: the score of all that can follow, if the next word does not go on with the span.
        begins = torch.arange(1, len(scores) - 1, 2, device=emissions.device)
        insides = begins + 1
        leaving = scores[:-1, :-1].index_fill(1, insides, FORBIDDEN)
        closing = torch.where(is_last, scores[:-1, -1], _step(backward.roll(-1, 0), leaving.T))

        found = []
        emissions = emissions.double()
        # For each word and type: the score of a span of this width that has come as far as that word.
        opened = forward[:, begins]
        tags = begins
        for width in range(1, max(lengths) + 1):
            if not ((opened + backward[:, tags] - emissions[:, tags]).exp() > threshold).any():
                break  # No span is likelier than its first words are.
            probabilities = (opened + closing[:, tags]).exp()
            above = probabilities > threshold
            for (last, kind), probability in zip(above.nonzero().tolist(), probabilities[above].tolist(), strict=True):
                row, word = places[last]
                found.append((probability, row, Span(kind, word + 1 - width, word + 1)))
            opened = opened.masked_fill(is_last, FORBIDDEN).roll(1, 0) + scores[tags, insides] + emissions[:, insides]
            tags = insides
        return found


def _step(scores: Tensor, transitions: Tensor) -> Tensor:
    """Gives the log of the sum of `exp(scores[i] + transitions[i, j])` over `i`, by one matrix product."""
    peak = scores.detach().amax(-1, keepdim=True)
    sums = (scores - peak).exp() @ transitions.exp()
    return sums.clamp(min=torch.finfo(sums.dtype).tiny ** 0.5).log() + peak


def _forward(padded: Tensor, scores: Tensor) -> Tensor:
    """Gives, by row, word and tag, the log of the summed scores of every way to reach it."""
    first, *others = padded.unbind(1)
    transitions = scores[:-1, :-1]
    steps = [first + scores[-1, :-1]]
    for emissions in others:
        steps.append(_step(steps[-1], transitions) + emissions)
    return torch.stack(steps, 1)


def _log_partition(forward: Tensor, lengths: Sequence[int], scores: Tensor) -> Tensor:
    last = forward[range(len(lengths)), [length - 1 for length in lengths]]
    return (last + scores[:-1, -1]).logsumexp(-1)
