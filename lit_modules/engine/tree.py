"""Token sequences merged into a prefix tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

Tokens = list[int]


def shared_length(first: Tokens, second: Tokens) -> int:
    low = 0
    high = min(len(first), len(second))
    while low < high:  # Comparing slices runs in C, and so beats a loop over tokens.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


@dataclass(frozen=True)
class Tree:
    """Nodes are in depth-first order, so node `j` is seen by exactly the nodes `j <= i < ends[j]`."""

    tokens: np.ndarray
    depths: np.ndarray
    ends: np.ndarray
    paths: list[np.ndarray]
    """The nodes of each sequence, in the order given."""

    @classmethod
    def of(cls, sequences: Sequence[Tokens]) -> "Tree":
        tokens: Tokens = []
        depths: list[int] = []
        ends = np.zeros(sum(map(len, sequences)), dtype=np.int64)
        path = np.zeros(0, dtype=np.int64)
        paths = [path] * len(sequences)
        previous: Tokens = []
        for number in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[number]
            shared = shared_length(previous, sequence)
            path = np.concatenate([path[:shared], np.arange(len(sequence) - shared) + len(tokens)])
            tokens += sequence[shared:]
            depths += range(shared, len(sequence))
            ends[path] = len(tokens)
            paths[number] = path
            previous = sequence
        return cls(np.array(tokens), np.array(depths), ends[: len(tokens)], paths)

    def __len__(self) -> int:
        return len(self.tokens)


def packs(sequences: Sequence[Tokens], pack_tokens: int) -> Iterator[list[int]]:
    """Number the sequences into trees of similar size, none much above `pack_tokens` unless one sequence is."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    new = [
        len(sequences[number]) - (shared_length(sequences[order[place - 1]], sequences[number]) if place else 0)
        for place, number in enumerate(order)
    ]
    even = sum(new) / max(1, -(-sum(new) // pack_tokens))
    pack: list[int] = []
    size = counted = 0
    for number, tokens in zip(order, new, strict=True):
        if pack and (size + tokens > pack_tokens or counted >= even):
            yield pack
            pack = []
            size = len(sequences[number]) - tokens  # The trunk is repeated.
            counted = 0
        pack.append(number)
        size = size + tokens
        counted = counted + tokens
    if pack:
        yield pack
