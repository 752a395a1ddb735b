"""A merge by least squares, known as RegMean: on each task's inputs, a layer acts as that task's specialist did.

The solution changes only the factors A, so it keeps the sum of the ranks.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lit_modules.adapters.factors import Factors

RIDGE = 1e-6


class Moments:
    """The second moments of one layer's inputs, to which every task contributes equally. They stay on the CPU."""

    def __init__(self, parts: Sequence[Factors]) -> None:
        self.parts = parts
        width = parts[0].a.shape[1]
        self.total = torch.zeros(width, width)
        self.products = [torch.zeros_like(part.a) for part in parts]
        """Each adapter's A, times the moments of its own tasks."""
        self.squares = torch.zeros(len(parts), width)
        """The diagonals of those moments."""

    def add(self, inputs: Tensor, owners: Sequence[int], weight: float) -> None:
        """`owners` are the adapters that were trained on these inputs' task. Their mean is its specialist."""
        rows = inputs.flatten(0, -2).float()
        moments = (rows.T @ rows).cpu().mul_(weight)
        self.total += moments
        for owner in owners:
            self.products[owner].addmm_(self.parts[owner].a, moments, alpha=1 / len(owners))
            self.squares[owner] += moments.diagonal() / len(owners)

    def solved(self, shrinkage: float) -> list[Factors]:
        """Shrinking the moments towards their diagonal keeps a few examples from deciding too much."""
        floor = RIDGE * self.total.diagonal().mean()
        diagonals = (shrinkage * self.squares + floor / len(self.parts)).double()
        system = (1 - shrinkage) * self.total.double() + diagonals.sum(0).diag()
        wanted = [
            (1 - shrinkage) * product.double() + part.a * diagonal
            for part, product, diagonal in zip(self.parts, self.products, diagonals, strict=True)
        ]
        solution = torch.cholesky_solve(torch.cat(wanted).T, torch.linalg.cholesky(system)).T.float()
        blocks = solution.split([part.rank for part in self.parts])
        return [Factors(part.b, a) for part, a in zip(self.parts, blocks, strict=True)]
