"""Products with a fixed sparse matrix."""

from typing import Any

import torch
from scipy.sparse import csr_array
from torch import Tensor


def as_tensor(matrix: Any, device: torch.device | str = "cpu") -> Tensor:
    rows = csr_array(matrix)
    rows.sort_indices()
    starts, columns, values = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
    return torch.sparse_csr_tensor(starts, columns, values.float(), rows.shape, device=device, check_invariants=False)


class SparseProduct(torch.autograd.Function):
    """Takes the transpose ready made, which torch would build again in each backward pass."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, transpose: Tensor, dense: Tensor) -> Tensor:
        context.transpose = transpose
        return matrix @ dense

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[None, None, Tensor]:
        return None, None, context.transpose @ grad_output.contiguous()
