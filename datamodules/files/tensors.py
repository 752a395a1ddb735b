"""Published feature tensors, loaded as weights only."""

from pathlib import Path

import torch
from torch import Tensor

from datamodules.errors import UserError


def read_vectors(path: Path, rows: int) -> Tensor:
    """A row per item. A row that is not finite becomes zeros, which stand for a missing vector."""
    try:
        vectors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Each way of being damaged has its own class.
        raise UserError(f"{path} is damaged, or holds more than a plain tensor. Save it with torch.save.") from error
    if not isinstance(vectors, Tensor) or vectors.ndim != 2:
        raise UserError(f"{path} must hold one tensor with a row per item. Save it again, or remove it.")
    if len(vectors) != rows:
        raise UserError(f"{path} has {len(vectors):,} rows, and there are {rows:,} items. Give it a row per item.")
    vectors = vectors.detach().float()
    vectors[~vectors.sum(1).isfinite()] = 0
    return vectors
