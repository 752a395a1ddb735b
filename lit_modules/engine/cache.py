"""The keys and values of the rows that are being written."""

import numpy as np
import torch
from torch import Tensor

from lit_modules.engine.sizes import aligned

STEP = 32
"""Rows grow and shrink by so many tokens."""


class KVCache:
    """Allocated once, and laid out for the longest row of the moment.

    A CPU's matrix product copies whatever is not contiguous, so a slice of longer rows would be copied at every step.
    """

    def __init__(self, states: list[Tensor], rows: int, longest: int) -> None:
        """`states` has each layer's keys and then its values, as [tokens, key heads, width]."""
        _, self._heads, self._width = states[0].shape
        self._memory = states[0].new_empty(len(states), rows * self._heads * self.room(longest) * self._width)
        self._length = 0
        self.lengths: list[int] = []
        """The tokens that each row holds."""

    @staticmethod
    def room(tokens: int) -> int:
        return aligned(tokens, STEP)

    def states(self) -> Tensor:
        """[layers * 2, rows, key heads, tokens, width]. Past a row's length it holds finite leftovers."""
        shape = torch.Size([len(self.lengths), self._heads, self._length, self._width])
        return self._memory[:, : shape.numel()].unflatten(1, shape)

    def fit(self, longest: int) -> None:
        """Make room for a row of `longest` tokens, which no row that is held exceeds."""
        if longest <= self._length <= self.room(longest) + STEP:
            return
        before = self.states()
        kept = min(self._length, self.room(longest))
        self._length = self.room(longest)
        for old, new in zip(before, self.states(), strict=True):
            new[:, :, :kept] = old[:, :, :kept].clone()
            new[:, :, kept:] = 0  # A masked place still counts if it holds a NaN.

    def admit(self, paths: list[np.ndarray], states: list[Tensor]) -> None:
        """Add a row for each path through a pack's `states`."""
        self.fit(max(*map(len, paths), *self.lengths, 1))
        self.lengths += map(len, paths)
        nodes = np.stack([np.pad(path, (0, self._length - len(path))) for path in paths])
        sources = nodes[:, None] * self._heads + np.arange(self._heads)[:, None]
        index = torch.as_tensor(sources.reshape(-1), device=self._memory.device)
        for rows, state in zip(self.states()[:, -len(paths) :], states, strict=True):
            torch.index_select(state.reshape(-1, self._width), 0, index, out=rows.view(-1, self._width))

    def remove(self, row: int) -> None:
        """The last row moves into the gap."""
        states = self.states()
        length = self.lengths.pop()
        if row < len(self.lengths):
            states[:, row, :, :length] = states[:, -1, :, :length]
            self.lengths[row] = length
