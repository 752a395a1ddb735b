"""A learned score from how a candidate lies to the given items. `per-candidate` adds it to the model's own.

A small model cannot learn from a thousand questions to compare two feature tokens.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lit_modules.features.slots import masked_mean
from lit_modules.features.vectors import ItemVectors

GAIN = 30.0
"""These few weights must grow to several units within the steps in which the fusion's move by 0.1."""


class Affinity(nn.Module):
    lengths: Tensor

    def __init__(self, vectors: ItemVectors) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(4 * len(vectors.widths)))
        sizes = [vectors[name].norm(dim=1) for name in vectors.widths]
        self.register_buffer(
            "lengths", torch.tensor([size.sum() / size.count_nonzero().clamp(min=1) for size in sizes])
        )

    def forward(self, sizes: list[int], tables: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Each modality's table has the given items and then the candidates, `sizes` of each, and which are present."""
        measures = []
        for (rows, present), typical in zip(tables, self.lengths, strict=True):
            given, offered = rows.split(sizes)
            known, has = present.split(sizes)
            cosines = functional.normalize(given, dim=-1) @ functional.normalize(offered, dim=-1).T
            nearest = cosines.masked_fill(~known[:, None], -1).amax(0) * known.any()
            size = offered.norm(dim=-1) / typical.clamp(min=1e-9)  # In LightGCN, it grows with popularity.
            measures += [masked_mean(cosines, known), nearest, size.log1p(), has.float()]
        return GAIN * self.weights @ torch.stack(measures)
