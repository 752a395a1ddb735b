"""Merging LoRA adapters from their files. The base model is never loaded."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from datamodules.errors import UserError
from datamodules.hashing import stable_hash
from lit_modules.adapters.factors import Factors, Parents, read_factors
from lit_modules.adapters.prompting import check_same_tokenizer
from lit_modules.settings import MergeSettings

EXACT_SVD_SIDE = 1024
"""Larger updates get a randomised SVD, since an exact one takes hours over a 7B model."""


def stacked(parts: Sequence[Factors], weights: Sequence[float]) -> Factors:
    """The weighted sum of the products B·A, exactly and with no cross terms."""
    b = torch.cat([part.b * weight for part, weight in zip(parts, weights, strict=True)], dim=-1)
    return Factors(b, torch.cat([part.a for part in parts], dim=-2))


def reduced(factors: Factors, rank: int) -> Factors:
    """The best approximation of that rank, found without forming the product."""
    left, b = torch.linalg.qr(factors.b)
    right, a = torch.linalg.qr(factors.a.mT)
    core = factorised(b @ a.mT, rank)
    return Factors(left @ core.b, core.a @ right.mT)


def factorised(update: Tensor, rank: int) -> Factors:
    if min(update.shape[-2:]) <= max(EXACT_SVD_SIDE, 2 * rank):
        u, s, vh = torch.linalg.svd(update, full_matrices=False)
    else:
        u, s, v = torch.svd_lowrank(update, q=2 * rank, niter=4)
        vh = v.mT
    return Factors(u[..., :rank] * s[..., None, :rank], vh[..., :rank, :])


def _ties(updates: Tensor, weights: Tensor, density: float) -> Tensor:
    """Weighs the updates before the signs are elected. Equal weights give the plain mean of those that agree."""
    from peft.utils.merge_utils import ties

    return ties(list(updates * weights * len(updates)), torch.ones(len(updates)), density)


def _dare(updates: Tensor, weights: Tensor, density: float) -> Tensor:
    from peft.utils.merge_utils import dare_linear

    return dare_linear(list(updates), weights.flatten(), density)


ON_PRODUCTS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {"ties": _ties, "dare": _dare}
"""Each takes a flattened update per adapter."""


def read_layers(folders: Sequence[Path]) -> tuple[Parents, dict[str, list[Factors]]]:
    """What the adapters share, and each layer's factors by adapter. One that leaves a layer alone has rank 0 there."""
    configs, adapters = zip(*map(read_factors, folders), strict=True)
    check_same_tokenizer(folders)
    on_parameters = [config for config in configs if config.target_parameters]
    if len({frozenset(config.target_parameters) for config in on_parameters}) > 1:
        raise UserError("The adapters have different target_parameters. Merge adapters that share them.")
    layers = {}
    for layer in sorted({layer for adapter in adapters for layer in adapter}):
        present = [adapter[layer] for adapter in adapters if layer in adapter]
        if len({(b.shape[:-1], a.shape[-1]) for b, a in present}) > 1:
            raise UserError(
                f"The adapters' shapes differ at {layer}, so their bases differ. Merge adapters of one base."
            )
        nothing = Factors(present[0].b[..., :0], present[0].a[..., :0, :])
        layers[layer] = [adapter.get(layer, nothing) for adapter in adapters]
    return Parents(folders, (on_parameters or configs)[0]), layers


def weights_for(count: int, settings: MergeSettings) -> list[float]:
    if settings.weights is not None and len(settings.weights) != count:
        raise UserError(f"There are {count} adapters and {len(settings.weights)} weights. Give one weight for each.")
    return settings.weights or [1 / count] * count


def merge_layers(
    layers: dict[str, list[Factors]], method: str, settings: MergeSettings, seed: int
) -> dict[str, Factors]:
    merged = {}
    with torch.random.fork_rng(devices=[]):
        for layer, parts in layers.items():
            torch.manual_seed(stable_hash(layer, seed))
            merged[layer] = _merge(layer, parts, method, settings)
    return merged


def _merge(layer: str, parts: list[Factors], method: str, settings: MergeSettings) -> Factors:
    weights = weights_for(len(parts), settings)
    ranks = [part.rank for part in parts]
    if method in ON_PRODUCTS:
        updates = torch.stack([b @ a for b, a in parts])
        update = ON_PRODUCTS[method](updates.flatten(1), torch.tensor(weights)[:, None], settings.density)
        return factorised(update.view_as(updates[0]), settings.rank or sum(ranks))
    if method == "factor-mean":
        if len(set(ranks)) > 1:
            raise UserError(f"factor-mean needs equal ranks, and {layer} has ranks {ranks}. Use --method mean.")
        b, a = (torch.tensordot(torch.tensor(weights), torch.stack(side), dims=1) for side in zip(*parts, strict=True))
        factors = Factors(b, a)
    else:
        factors = stacked(parts, weights)
    rank = settings.rank or (max(ranks) if method == "svd" else None)
    return reduced(factors, rank) if rank else factors
