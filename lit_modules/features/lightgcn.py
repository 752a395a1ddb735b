"""LightGCN (He et al.): item vectors from who holds which item."""

from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule
from scipy.sparse import block_array, csr_array, diags_array
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

from lit_modules.features.sparse import SparseProduct, as_tensor
from lit_modules.settings import GraphSettings, ItemVectorSettings
from lit_modules.trainer import trainer_for

WIDTH = 64
LAYERS = 3
L2 = 1e-4
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 10_000
RIVALS = 20


def normalised(owners: np.ndarray, items: np.ndarray, shape: tuple[int, int]) -> Any:
    """The symmetric operator over owners and then items."""
    edges = csr_array((np.ones(len(owners), dtype=np.float32), (owners, items)), shape=shape)
    adjacency = block_array([[None, edges], [edges.T, None]], format="csr")
    scale = diags_array(np.maximum(adjacency.sum(1), 1) ** -0.5)
    return scale @ adjacency @ scale


def propagated(operator: Tensor, start: Tensor) -> Tensor:
    total = layer = start
    for _ in range(LAYERS):
        layer = SparseProduct.apply(operator, operator, layer)
        total = total + layer
    return total / (LAYERS + 1)


class LightGCN(LightningModule):
    """Trained by BPR with one uniform negative, until held-out edges stop being ranked better."""

    def __init__(self, owners: np.ndarray, items: np.ndarray, settings: GraphSettings) -> None:
        super().__init__()
        self.settings = settings
        self.shape = (int(owners.max()) + 1, int(items.max()) + 1)
        order = torch.randperm(len(owners)).numpy()
        # An edge can be judged only if both of its ends keep another.
        spare = (np.bincount(owners)[owners[order]] > 1) & (np.bincount(items)[items[order]] > 1)
        held = np.zeros(len(order), dtype=bool)
        held[order[spare][: min(int(HELD_OUT_SHARE * len(order)), MAX_HELD_OUT)]] = True
        edges = torch.from_numpy(np.stack([owners, items + self.shape[0]], axis=1))
        self.edges = edges[~held]
        self.held_out = edges[held]
        self.rivals = self._negatives(len(self.held_out), RIVALS)
        self.operator = as_tensor(normalised(owners[~held], items[~held], self.shape))
        self.start = nn.Parameter(0.1 * torch.randn(sum(self.shape), WIDTH))
        self.best = self.start.detach()
        self.best_score = -1.0
        self.idle = 0

    def _negatives(self, *size: int) -> Tensor:
        return torch.randint(self.shape[0], sum(self.shape), size)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.operator = self.operator.to(self.device)
        return torch.optim.Adam([self.start], self.settings.learning_rate, fused=True)

    def train_dataloader(self) -> DataLoader:
        triples = torch.cat([self.edges, self._negatives(len(self.edges), 1)], dim=1)[torch.randperm(len(self.edges))]
        size = max(self.settings.batch_size, -(-len(triples) // (self.settings.most_steps or len(triples))))
        return DataLoader(triples.split(size), batch_size=None)

    def training_step(self, triples: Tensor, index: int) -> Tensor:
        owner, held, other = functional.embedding(triples, propagated(self.operator, self.start)).unbind(1)
        penalty = functional.embedding(triples, self.start).square().sum() / (2 * len(triples))
        return functional.softplus((owner * (other - held)).sum(-1)).mean() + L2 * penalty

    @torch.no_grad()
    def on_train_epoch_end(self) -> None:
        if not len(self.held_out):
            return
        vectors = propagated(self.operator, self.start)
        scores = (
            vectors[torch.cat([self.held_out[:, 1:], self.rivals], dim=1)] @ vectors[self.held_out[:, 0], :, None]
        )[..., 0]
        score = float((1 / (scores >= scores[:, :1]).sum(1)).mean())  # The mean reciprocal rank.
        self.idle += 1
        if score > self.best_score:
            self.best = self.start.detach().clone()
            self.best_score = score
            self.idle = 0
        self.trainer.should_stop = self.idle >= self.settings.patience


def item_vectors(graph: csr_array, settings: ItemVectorSettings) -> Tensor:
    """A row per column of `graph`. An item without an edge gets zeros."""
    vectors = torch.zeros(graph.shape[1], WIDTH)
    if not graph.nnz:
        return vectors
    (_, owners), (present, items) = (np.unique(ends, return_inverse=True) for ends in graph.nonzero())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LightGCN(owners, items, settings.features.graph)
        options: dict[str, Any] = {"max_epochs": model.settings.epochs, "reload_dataloaders_every_n_epochs": 1}
        with trainer_for(settings, Callback(), **options) as trainer:
            trainer.fit(model)
    start = model.best if len(model.held_out) else model.start.detach()
    # The held-out edges have served their purpose, and join in for the last pass.
    vectors[present] = propagated(as_tensor(normalised(owners, items, model.shape)), start.cpu())[model.shape[0] :]
    return vectors
