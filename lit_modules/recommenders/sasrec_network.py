"""SASRec (Kang and McAuley): causal self-attention over a user's purchases, which predicts the next one."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lit_modules.recommenders.settings import NetworkSettings

BLOCK_ROWS = {"cpu": 64, "cuda": 4096}
"""On a CPU, the logits of so few positions stay in its cache."""


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        """`states` has a row per purchase. Most histories are short, so only attention pads them."""
        packed = self.query_key_value(self.attention_norm(states))
        padded = packed.new_zeros(*present.shape, packed.shape[1]).index_put_((present,), packed)
        query, key, value = padded.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.dropout(self.output(attended.transpose(1, 2)[present].flatten(1)))
        return states + self.dropout(self.feed_forward(states))


class SasRecNetwork(nn.Module):
    def __init__(self, item_count: int, settings: NetworkSettings) -> None:
        super().__init__()
        width = settings.width
        self.items = nn.Embedding(item_count, width)
        self.positions = nn.Embedding(settings.max_history, width)
        self.input = nn.Sequential(nn.LayerNorm(width), nn.Dropout(settings.dropout))
        self.blocks = nn.ModuleList(Block(width, settings.heads, settings.dropout) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(width)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, items: Tensor, lengths: Tensor) -> Tensor:
        """Gives a state after each purchase. `items` holds one history after another."""
        places = torch.arange(int(lengths.max()), device=items.device)
        present = places < lengths[:, None]
        # Counted from the start, since a count from the end would tell a position how many purchases follow.
        states = self.input(self.items(items) + self.positions(places.expand_as(present)[present]))
        for block in self.blocks:
            states = block(states, present)
        return self.norm(states)


class CatalogueCrossEntropy(torch.autograd.Function):
    """The summed cross-entropy over all items. It takes its gradients block by block, and so keeps no logits."""

    @staticmethod
    def forward(context: Any, states: Tensor, items: Tensor, targets: Tensor) -> Tensor:
        loss = states.new_zeros(())
        grad_states = torch.empty_like(states)
        grad_items = torch.zeros_like(items)
        block_rows = BLOCK_ROWS[states.device.type]
        buffer = states.new_empty(min(block_rows, len(states)), len(items))
        for start in range(0, len(states), block_rows):
            block = slice(start, start + block_rows)
            shares = torch.mm(states[block], items.T, out=buffer[: len(states) - start])
            torch.softmax(shares, 1, out=shares)
            cells = (torch.arange(len(shares), device=shares.device), targets[block])
            loss -= shares[cells].clamp(min=torch.finfo(shares.dtype).tiny).log().sum()
            shares[cells] -= 1
            torch.mm(shares, items, out=grad_states[block])
            grad_items.addmm_(shares.T, states[block])
        context.save_for_backward(grad_states, grad_items)
        return loss

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_states, grad_items = context.saved_tensors
        return grad_output * grad_states, grad_output * grad_items, None
