"""MultiVAE (Liang et al.), BiLSTM (Han et al.) and HyperGraph (Yu et al.), as we reconstruct them for bundles."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from lit_modules.bundlers.base import Bundler, ItemSlots, Sets, set_loss
from lit_modules.features.slots import WIDTH, masked_mean, perceptron
from lit_modules.features.sparse import SparseProduct, as_tensor
from lit_modules.features.vectors import ItemVectors
from lit_modules.hardware import device_of

LAST_KL_WEIGHT = 0.2


class MultiVae(Bundler):
    modalities = ()

    def build(self, vectors: ItemVectors) -> nn.ModuleDict:
        items = len(vectors.catalogue.ids)
        hidden = self.settings.bundler.hidden
        sizes = {"encoder": (items, hidden, 2 * WIDTH), "decoder": (WIDTH, hidden, items)}
        return nn.ModuleDict({name: perceptron(*widths, activation=nn.Tanh) for name, widths in sizes.items()})

    def _latent(self, given: Sets) -> tuple[Tensor, ...]:
        """Its mean and its log-variance."""
        hot = torch.zeros(len(given.items), len(self.task.catalogue.ids), device=self.device)
        hot.scatter_add_(
            1, given.items, functional.dropout(functional.normalize(given.present.float()), 0.5, self.training)
        )
        return self.network["encoder"](hot).chunk(2, dim=-1)

    def logits(self, given: Sets) -> Tensor:
        return self.network["decoder"](self._latent(given)[0])

    def loss(self, bundles: Sets, names: list[str]) -> Tensor:
        mean, log_variance = self._latent(bundles)
        logits = self.network["decoder"](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(-1).mean() / 2
        likelihood = (logits.log_softmax(-1).gather(1, bundles.items) * bundles.present).sum(-1).mean()
        return LAST_KL_WEIGHT * min(1, 2 * self.steps_done / self.steps) * divergence - likelihood


class BiLstm(Bundler):
    def build(self, vectors: ItemVectors) -> nn.ModuleDict:
        lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True, bidirectional=True)
        return nn.ModuleDict({"slots": ItemSlots(vectors), "lstm": lstm, "out": nn.Linear(2 * WIDTH, WIDTH)})

    def logits(self, given: Sets) -> Tensor:
        every = self.network["slots"](slice(None)).mean(-2)
        lengths = given.present.sum(1).cpu()
        seeds = pack_padded_sequence(
            functional.embedding(given.items, every), lengths, batch_first=True, enforce_sorted=False
        )
        _, (finals, _) = self.network["lstm"](seeds)
        return self.network["out"](torch.cat(list(finals), dim=-1)) @ every.T


class HyperGraph(Bundler):
    def build(self, vectors: ItemVectors) -> nn.ModuleDict:
        baskets = vectors.catalogue.baskets
        device = device_of(self.settings)
        self.by_bundle = as_tensor(baskets, device)
        self.by_item = as_tensor(baskets.T, device)
        self.members = torch.from_numpy(baskets.sum(1)).to(device)[:, None]
        return nn.ModuleDict({"slots": ItemSlots(vectors)})

    def logits(self, given: Sets, left_out: list[int] | None = None) -> Tensor:
        edges = torch.ones_like(self.members)
        edges[left_out or []] = 0
        scale = (self.by_item @ edges).clamp(min=1).rsqrt()
        vectors = self.network["slots"](slice(None)).mean(-2)
        gathered = SparseProduct.apply(self.by_bundle, self.by_item, scale * vectors) * edges / self.members
        spread = scale * SparseProduct.apply(self.by_item, self.by_bundle, gathered)
        every = vectors / 2 + functional.dropout(spread, 0.2, self.training) / 3
        return masked_mean(functional.embedding(given.items, every), given.present) @ every.T

    def loss(self, bundles: Sets, names: list[str]) -> Tensor:
        """The batch's own hyperedges would carry its targets to its seeds."""
        given = bundles.some(0.5)
        numbers = [self.task.catalogue.basket_numbers[name] for name in names]
        return set_loss(self.logits(given, numbers), bundles.without(given))
