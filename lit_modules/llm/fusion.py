"""Bundle-LLM's feature tokens: an item's vectors, fused and projected into the model's embedding space."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules.examples import Fields
from datamodules.prompts import Part, Slot
from lit_modules.features.slots import WIDTH, SlotAttention, perceptron
from lit_modules.features.vectors import ItemVectors
from lit_modules.llm.affinity import Affinity
from lit_modules.settings import FusionSettings

KINDS = ("separator", "fused", "media", "ui", "bi")
INDICATORS = {"media": " media token: ", "ui": " user-level token: ", "bi": " bundle-level token: "}
TEXT_SEPARATOR = " content token: "


class Fusion(nn.Module):
    centre: Tensor

    def __init__(self, vectors: ItemVectors, settings: FusionSettings, neutral: Tensor) -> None:
        """Tokens start near the embedding `neutral`, so that at first they leave the tuned model as it was."""
        super().__init__()
        self.vectors = vectors
        self.settings = settings
        self.names = list(vectors.widths)
        self.maps = nn.ModuleDict(
            {
                name: perceptron(width, 256, WIDTH) if name == "media" else nn.Linear(width, WIDTH)
                for name, width in vectors.widths.items()
            }
        )
        self.attention = SlotAttention()
        self.projector = perceptron(WIDTH, 128, len(neutral), activation=nn.GELU)
        self.separator = nn.Parameter(neutral.clone())
        with torch.no_grad():
            last = self.projector.get_submodule("2")
            last.get_parameter("weight").mul_(neutral.std())
            last.get_parameter("bias").copy_(neutral)
        self.affinity = Affinity(vectors) if settings.affinity else None
        media = vectors["media"] if "media" in self.names else torch.zeros(1, 0)
        # All photos of a shop are much alike, and what they share would drown the rest.
        self.register_buffer("centre", media.sum(0) / media.any(1).sum().clamp(min=1))
        self._present = {name: vectors[name].any(1).numpy() for name in self.names}

    def extra_fields(self, item: int) -> Fields:
        """What follows the item's title in a prompt."""
        fields: Fields = {} if "text" in self.settings.modalities else {"title": ""}
        if self.settings.tokens == "prompt":
            present = [name for name in self.names if self._present[name][item]]
            parts = [part for name in present for part in (Part(INDICATORS[name]), Part.of(Slot(name, item)))]
        else:
            separators = {"none": [], "text": [Part(TEXT_SEPARATOR)], "soft": [Part.of(Slot("separator", 0))]}
            parts = [*separators[self.settings.separator], Part.of(Slot("fused", item))]
        return fields | {"token": tuple(parts)}

    @staticmethod
    def tokens(slot: Slot) -> list[int]:
        """A virtual token, the same wherever the slot occurs."""
        return [-1 - (slot.key * len(KINDS) + KINDS.index(slot.kind))]

    def _inputs(self, name: str, items: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.vectors[name][items]
        present = rows.any(-1)
        return (rows - self.centre if name == "media" else rows) * present[..., None], present

    def embed(self, codes: Tensor) -> Tensor:
        items = codes // len(KINDS)
        kinds = codes % len(KINDS)
        inputs, present = zip(*(self._inputs(name, items) for name in self.names), strict=True)
        # Unit length leaves entries too small for freshly drawn layers, so inputs are scaled to unit variance.
        mapped = [
            self.maps[name](functional.rms_norm(rows, rows.shape[-1:]))
            for name, rows in zip(self.names, inputs, strict=True)
        ]
        used = torch.stack([(kinds == KINDS.index("fused")) | (kinds == KINDS.index(name)) for name in self.names], 1)
        fused = self.attention(functional.normalize(torch.stack(mapped, 1), dim=-1), torch.stack(present, 1) & used)
        return torch.where(
            (kinds == KINDS.index("separator"))[:, None], self.separator, self.projector(fused * WIDTH**0.5)
        )

    def closeness(self, context: list[int], candidates: list[int]) -> Tensor | float:
        if not self.affinity:
            return 0.0
        items = torch.tensor(context + candidates, device=self.separator.device)
        return self.affinity([len(context), len(candidates)], [self._inputs(name, items) for name in self.names])
