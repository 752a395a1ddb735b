"""Our own merge: the weight of each adapter in each layer is fitted on a few validation examples."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from datamodules.task import Task
from lit_modules.adapters.factors import Factors, Parents, write_factors
from lit_modules.adapters.merge import stacked, weights_for
from lit_modules.llm.module import LanguageModel
from lit_modules.settings import LanguageModelSettings, MergeSettings


class _Mixing(nn.Module):
    """Scales each adapter's columns of a stacked B."""

    def __init__(self, weights: list[float], parts: list[Factors], like: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(like.new_tensor(weights))
        experts = parts[0].a.shape[:-2].numel()
        owners = [owner for owner, part in enumerate(parts) for _ in range(part.rank * experts)]
        self.owners = owners + [0] * (like.shape[1] - len(owners))  # The padding is zero anyway.

    def forward(self, b: Tensor) -> Tensor:
        return b * self.weights[self.owners]


class TunedMerge(LanguageModel):
    def __init__(
        self,
        settings: LanguageModelSettings,
        tasks: Mapping[str, Task],
        parents: Parents,
        layers: dict[str, list[Factors]],
        merging: MergeSettings,
    ) -> None:
        super().__init__("tuned", settings, tasks)
        self.parents = parents
        self.layers = layers
        self.merging = merging

    def start_learning(self) -> None:
        whole = {layer: stacked(parts, [1.0] * len(parts)) for layer, parts in self.layers.items()}
        with TemporaryDirectory() as folder:
            write_factors(Path(folder), whole, self.parents)
            self.backbone.load_adapter(Path(folder))
        self.backbone.restore_prompting(self.parents.folders[0])
        self.backbone.model.requires_grad_(False)
        mixings = []
        for layer, parts in self.layers.items():
            b = self.backbone.model.get_submodule(layer).lora_B["default"]
            start = weights_for(len(parts), self.merging)
            mixings.append(_Mixing(start, parts, b.weight))
            parametrize.register_parametrization(b, "weight", mixings[-1])
        self.mixings = nn.ParameterList(mixing.weights for mixing in mixings)

    def fitted(self) -> dict[str, list[float]]:
        return dict(zip(self.layers, torch.stack(list(self.mixings)).tolist(), strict=True))
