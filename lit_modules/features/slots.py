"""How an item's vectors become one. Bundle-LLM and CLHE share this."""

from itertools import pairwise

import torch
from torch import Tensor, nn

WIDTH = 64


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), activation())]
    return nn.Sequential(*layers[:-1])


def masked_mean(rows: Tensor, present: Tensor) -> Tensor:
    return (rows * present[..., None]).sum(-2) / present.sum(-1, keepdim=True).clamp(min=1)


class SlotAttention(nn.Module):
    """One head with query and key maps only. The slots are the values, and the result is their mean."""

    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, slots: Tensor, present: Tensor) -> Tensor:
        """`slots` is [..., slots, width]. Those not `present` have no effect."""
        scores = self.query(slots) @ self.key(slots).mT * WIDTH**-0.5
        weights = scores.masked_fill(~present[..., None, :], torch.finfo(scores.dtype).min).softmax(-1)
        return masked_mean(weights @ slots, present)
