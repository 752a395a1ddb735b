"""PEFT's files for LoRA on a bare parameter, such as the fused experts of a mixture-of-experts model.

A key names the module, and one `.base_layer` for each further parameter of that module, but never the parameter.
"""

from itertools import permutations
from typing import Any

from torch import Tensor

NESTING = ".base_layer"


def module_of(layer: str) -> str:
    return layer.replace(NESTING, "")


def is_parameter(config: Any, layer: str) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    if not config.target_parameters:
        return False
    return not (config.target_modules and check_target_module_exists(config, module_of(layer)))


def rank_and_alpha(config: Any, name: str) -> tuple[int, float]:
    from peft.utils.other import get_pattern_key

    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern.keys(), name), config.r)
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern.keys(), name), config.lora_alpha)
    return rank, alpha


def parameter_ranks(config: Any, layer: str, rows: dict[str, int]) -> set[tuple[int, float]]:
    """Each rank and alpha that `layer` may have, given the rows of every layer's A.

    A has `rank` rows for each expert, and all parameters of a module have the same number of experts.
    """
    module = module_of(layer)
    siblings = [name for name in rows if module_of(name) == module]
    targets = [target.rpartition(".") for target in config.target_parameters]
    names = {name for owner, _, name in targets if owner and f".{module}".endswith(f".{owner}")}
    if len(names) < len(siblings):
        names |= {name for owner, _, name in targets if not owner}
    possible = set()
    for assignment in permutations(names, len(siblings)):
        sizes = [rank_and_alpha(config, f"{module}.{name}") for name in assignment]
        experts = {rows[sibling] / rank for sibling, (rank, _) in zip(siblings, sizes, strict=True)}
        if len(experts) == 1 and experts.pop().is_integer():
            possible.add(sizes[siblings.index(layer)])
    return possible


def by_expert(b: Tensor, a: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """From PEFT's layout to [experts, out, rank] and [experts, rank, in]."""
    return b.unflatten(1, (rank, -1)).permute(2, 0, 1), a.unflatten(0, (-1, rank))


def as_stored(b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    return b.permute(1, 2, 0).flatten(1), a.flatten(0, 1)
