"""What the conventional bundle models share: whole training bundles, item vectors and the set loss."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from safetensors.torch import save_file
from scipy.special import log_softmax
from torch import Tensor, nn
from torch.nn import functional

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.sources.questions import WHOLE
from datamodules.task import Task
from datamodules.whole_catalogue import narrowed
from lit_modules.answer import Answer
from lit_modules.features import vectors as stored
from lit_modules.features.slots import WIDTH, perceptron
from lit_modules.features.vectors import ItemVectors, check_files, item_keys, load_weights, read_weights, vector_inputs
from lit_modules.hardware import device_of
from lit_modules.learner import Learner
from lit_modules.settings import BundleModelSettings

FILE = "model.safetensors"


class Sets(NamedTuple):
    """Bundles, padded to one length."""

    items: Tensor
    present: Tensor

    def some(self, share: float) -> "Sets":
        """A random part of each, of at least one item, moved to the front in random order."""
        order = torch.rand(self.items.shape, device=self.items.device).masked_fill(~self.present, 2).argsort(1)
        counts = (self.present.sum(1, keepdim=True) * share).long().clamp(min=1)
        return Sets(self.items.gather(1, order), torch.arange(order.shape[1], device=order.device) < counts)

    def without(self, part: "Sets") -> "Sets":
        taken = ((self.items[:, :, None] == part.items[:, None]) & part.present[:, None]).any(-1)
        return Sets(self.items, self.present & ~taken)


def set_loss(logits: Tensor, targets: Sets) -> Tensor:
    """The mean negative log-softmax, over the whole catalogue, of each bundle's targets."""
    chosen = logits.log_softmax(-1).gather(1, targets.items) * targets.present
    return -(chosen.sum(1) / targets.present.sum(1).clamp(min=1)).mean()


class ItemSlots(nn.Module):
    """An item's content, its id row and its user-item vector. Content stands in where the others are missing."""

    warm: Tensor

    def __init__(self, vectors: ItemVectors) -> None:
        super().__init__()
        self.vectors = vectors
        widths = vectors.widths
        self.content = nn.ModuleDict(
            {name: perceptron(width, width, 256, WIDTH) for name, width in widths.items() if name != "ui"}
        )
        self.feedback = nn.Linear(widths["ui"], WIDTH) if "ui" in widths else None
        self.ids = nn.Parameter(torch.empty(len(vectors.catalogue.ids), WIDTH))
        self.register_buffer("warm", torch.from_numpy(vectors.catalogue.popularity > 0))

    def forward(self, items: Tensor | slice) -> Tensor:
        """[..., 3, width], each slot of unit length."""
        rows = {name: self.vectors[name][items] for name in self.vectors.widths}
        parts = [
            functional.normalize(layers(functional.normalize(rows[name], dim=-1)), dim=-1)
            * rows[name].any(-1, keepdim=True)
            for name, layers in self.content.items()
        ]
        content = torch.stack(parts).sum(0)
        identities = torch.where(self.warm[items][..., None], self.ids[items], content)
        feedback = (
            torch.where(rows["ui"].any(-1, keepdim=True), self.feedback(rows["ui"]), content)
            if self.feedback
            else content
        )
        return functional.normalize(torch.stack([content, identities, feedback], dim=-2), dim=-1)


class Bundler(Learner):
    Settings = BundleModelSettings
    settings: BundleModelSettings
    formats = ("choice",)
    needs_model = False
    learns_from = WHOLE
    ranks_catalogue = True
    modalities: ClassVar[tuple[str, ...]] = ("media", "title", "ui")

    def build(self, vectors: ItemVectors) -> nn.ModuleDict:
        raise NotImplementedError

    def logits(self, given: Sets) -> Tensor:
        """For each bundle, a score per item of the catalogue."""
        raise NotImplementedError

    def loss(self, bundles: Sets, names: list[str]) -> Tensor:
        given = bundles.some(0.5)
        return set_loss(self.logits(given), bundles.without(given))

    def check(self) -> None:
        self.task = self.only_task()
        check_files(self.task, self.settings, self.modalities)

    def inputs(self) -> dict[str, Any]:
        return {"vector_inputs": vector_inputs(self.task, self.settings, self.modalities)}

    def stage_hyperparameters(self) -> list[dict[str, Any]]:
        (hyperparameters,) = super().stage_hyperparameters()
        return [hyperparameters | {"catalogue": self.task.catalogue.fingerprint} | self.inputs()]

    def start_learning(self) -> None:
        self._build(ItemVectors.of(self.task, self.settings, self.modalities))

    def _build(self, vectors: ItemVectors) -> None:
        self.vectors = vectors
        self.network = self.build(vectors)
        for weight in self.network.parameters():
            nn.init.xavier_normal_(weight) if weight.ndim > 1 else nn.init.zeros_(weight)
        self.to(device_of(self.settings))

    def features(self) -> list[str]:
        return list(self.vectors.widths)

    def save(self, folder: Path) -> None:
        save_file({name: weight.clone() for name, weight in self.network.state_dict().items()}, folder / FILE)
        self.vectors.save(folder)

    def restore(self, folder: Path) -> None:
        if not torch.equal(read_weights(folder / stored.FILE)["keys"], item_keys(self.task.catalogue)):
            raise UserError(f"{folder} holds a row for each item of another catalogue. Pass that one to --data.")
        self._build(ItemVectors.restored(folder, self.task, self.settings, self.modalities))
        load_weights(self.network, folder / FILE)

    def _sets(self, ids: Sequence[list[str]]) -> Sets:
        rows = [self.task.catalogue.rows(basket) for basket in ids]
        width = max(map(len, ids))
        padded = torch.tensor([row + [-1] * (width - len(row)) for row in rows], device=self.device)
        return Sets(padded.clamp(min=0), padded >= 0)

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        given = self._sets([example.fields["context_ids"] for example in examples])
        if self.training:
            yield self.loss(given, [example.group for example in examples])
        else:
            yield set_loss(self.logits(given), self._sets([[example.target] for example in examples]))

    @torch.no_grad()
    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        logits = self.logits(self._sets([example.fields["context_ids"] for example in examples])).cpu().numpy()
        listed = (narrowed(task.catalogue, example, row) for example, row in zip(examples, logits, strict=True))
        self.on_progress(len(examples))
        return [Answer.scored(task, example, log_softmax(scores).tolist()) for example, scores in listed]
