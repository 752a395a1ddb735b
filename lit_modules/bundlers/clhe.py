"""CLHE (Ma et al.): a hierarchical encoder of items and bundles, with two contrastive losses."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lit_modules.bundlers.base import Bundler, ItemSlots, Sets, set_loss
from lit_modules.features.slots import WIDTH, SlotAttention, perceptron
from lit_modules.features.vectors import ItemVectors

DROPPED_SHARE = 0.2
NOISE = 0.02


class _ItemEncoder(nn.Module):
    def __init__(self, vectors: ItemVectors) -> None:
        super().__init__()
        self.slots = ItemSlots(vectors)
        self.attention = SlotAttention()

    def forward(self, items: Tensor | slice, dropped_share: float = 0) -> Tensor:
        slots = self.slots(items)
        present = torch.ones_like(slots[..., 0])
        return self.attention(slots, functional.dropout(present, dropped_share, training=dropped_share > 0) > 0)


def info_nce(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    cosines = functional.normalize(first, dim=-1) @ functional.normalize(second, dim=-1).T
    return functional.cross_entropy(cosines / temperature, torch.arange(len(first), device=first.device))


class Clhe(Bundler):
    def build(self, vectors: ItemVectors) -> nn.ModuleDict:
        encoders = {name: _ItemEncoder(vectors) for name in ("members", "candidates")}
        return nn.ModuleDict({**encoders, "bundle": SlotAttention(), "projector": perceptron(WIDTH, WIDTH, WIDTH)})

    def _bundles(self, *views: Sets) -> list[Tensor]:
        items, places = torch.stack([view.items for view in views]).unique(return_inverse=True)
        members = functional.embedding(places, functional.layer_norm(self.network["members"](items), [WIDTH]))
        return [self.network["bundle"](vectors, view.present) for vectors, view in zip(members, views, strict=True)]

    def logits(self, given: Sets) -> Tensor:
        return self._bundles(given)[0] @ self.network["candidates"](slice(None)).T

    def loss(self, bundles: Sets, names: list[str]) -> Tensor:
        settings = self.settings.bundler
        project = self.network["projector"]
        whole, part = self._bundles(bundles, bundles.some(settings.kept_share))
        every = self.network["candidates"](slice(None))
        items = bundles.items[bundles.present].unique()
        if settings.item_view == "dropout":
            views = every[items], self.network["candidates"](items, DROPPED_SHARE)
        else:
            views = project(every[items]), project(every[items] + NOISE * torch.randn_like(every[items]))
        return (
            set_loss(whole @ every.T, bundles)
            + settings.item_weight * info_nce(*views, settings.item_temperature)
            + settings.bundle_weight * info_nce(whole, part, settings.bundle_temperature)
        )
