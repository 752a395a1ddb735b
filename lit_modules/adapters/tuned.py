"""Our own merge, from a few validation examples: least squares, and then a fitted weight for each adapter and layer."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from datamodules.task import Task
from lit_modules.adapters.factors import Factors, Parents, write_factors
from lit_modules.adapters.merge import stacked, weights_for
from lit_modules.adapters.regression import Moments
from lit_modules.engine.kernels import without_cudnn_attention
from lit_modules.engine.score import answer_losses
from lit_modules.engine.tree import Tree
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


def _add_inputs(moments: Moments, owners: Sequence[int], weight: float, layer: nn.Module, inputs: tuple) -> None:
    moments.add(inputs[0], owners, weight)


class TunedMerge(LanguageModel):
    def __init__(
        self,
        settings: LanguageModelSettings,
        tasks: Mapping[str, Task],
        parents: Parents,
        layers: dict[str, list[Factors]],
        merging: MergeSettings,
        owners: Mapping[str, Sequence[int]],
    ) -> None:
        """`owners` gives, by task, the numbers of the adapters that were trained on it."""
        super().__init__("tuned", settings, tasks)
        self.parents = parents
        self.layers = layers
        self.merging = merging
        self.owners = owners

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
            mixings.append(_Mixing(weights_for(len(parts), self.merging), parts, b.weight))
            parametrize.register_parametrization(b, "weight", mixings[-1])
        self.mixings = nn.ParameterList(mixing.weights for mixing in mixings)
        if self.regresses:
            self._regress(self._moments())

    @property
    def regresses(self) -> bool:
        """It takes knowing which adapter serves which task. Given weights are a wish to start from their sum."""
        known = {owner for name in self.tasks for owner in self.owners[name]}
        is_whole = len(known) == len(self.parents.folders) and all(self.owners[name] for name in self.tasks)
        tasks_differ = len({tuple(self.owners[name]) for name in self.tasks}) > 1
        return is_whole and tasks_differ and self.merging.weights is None

    @torch.no_grad()
    def _moments(self) -> dict[str, Moments]:
        """Each task's examples go through its own specialist. Fused experts keep the mean."""
        model = self.backbone.model
        start = [weights.clone() for weights in self.mixings]
        moments = {
            layer: Moments(parts)
            for layer, parts in self.layers.items()
            if type(model.get_submodule(layer)).__name__.startswith("Linear")
        }
        for name, task in self.tasks.items():
            owners = self.owners[name]
            for weights in self.mixings:
                weights.zero_()[list(owners)] = 1 / len(owners)
            examples = list(task.train)
            prompts, answers = self.supervised(examples)
            tokens = len(Tree.of([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]))
            with ExitStack() as hooks, without_cudnn_attention():
                for layer, kept in moments.items():
                    hook = partial(_add_inputs, kept, owners, 1 / tokens)
                    hooks.enter_context(model.get_submodule(layer).register_forward_pre_hook(hook))
                list(answer_losses(self.runner, prompts, answers, [0.0] * len(examples)))
        for weights, before in zip(self.mixings, start, strict=True):
            weights.copy_(before)
        return moments

    @torch.no_grad()
    def _regress(self, moments: dict[str, Moments]) -> None:
        for layer, weights in zip(self.layers, self.mixings, strict=True):
            if layer in moments:
                self.layers[layer] = parts = moments[layer].solved(self.merging.shrinkage)
                a = torch.cat([part.a for part in parts])
                self.backbone.model.get_submodule(layer).lora_A["default"].weight[: len(a)] = a
                weights.fill_(1)

    def fitted(self) -> dict[str, list[float]]:
        return dict(zip(self.layers, torch.stack(list(self.mixings)).tolist(), strict=True))
