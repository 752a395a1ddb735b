"""Before its stage, a feature token learns to predict its item's title, so that it starts out like a word.

The language model takes no part, so this takes seconds.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules.prompts import Slot
from lit_modules.engine.tree import Tokens
from lit_modules.llm.fusion import Fusion

MAX_ITEMS = 20_000
BATCH_ITEMS = 128
LEARNING_RATE = 2e-3


def align(fusion: Fusion, embedding: nn.Module, items: Sequence[int], titles: Sequence[Tokens]) -> None:
    """A token's direction from the mean word is fitted to its title's. It then gets a word's distance from it."""
    device = fusion.separator.device
    with torch.no_grad():
        means = torch.stack([embedding(torch.tensor(title, device=device)).float().mean(0) for title in titles])
        words = embedding(torch.tensor(sorted({token for title in titles for token in title}), device=device)).float()
    targets = means - means.mean(0)
    kinds = fusion.names if fusion.settings.tokens == "prompt" else ["fused"]
    codes = torch.tensor([[-1 - fusion.tokens(Slot(kind, item))[0] for kind in kinds] for item in items], device=device)
    last = fusion.projector.get_submodule("2")
    weight = last.get_parameter("weight")
    bias = last.get_parameter("bias")
    nn.init.zeros_(bias)
    optimizer = torch.optim.Adam(fusion.parameters(), LEARNING_RATE)

    def tokens(rows: Tensor) -> Tensor:
        return fusion.embed(codes[rows].flatten()).unflatten(0, (len(rows), -1))

    for _ in range(fusion.settings.align_steps):
        rows = torch.randint(len(items), (BATCH_ITEMS,)).to(device)
        functional.mse_loss(tokens(rows), targets[rows, None].expand(-1, len(kinds), -1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        # A prediction of many words' mean is far shorter than one word.
        spread = tokens(torch.arange(len(items), device=device)).norm(dim=-1).mean().clamp(min=1e-6)
        scale = (words - words.mean(0)).norm(dim=-1).mean() / spread
        weight.mul_(scale)
        bias.mul_(scale).add_(words.mean(0))
