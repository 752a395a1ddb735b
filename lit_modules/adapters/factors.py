"""A LoRA adapter's files, read and written without its base model."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from datamodules.errors import UserError, first_line
from lit_modules.adapters import experts
from lit_modules.adapters.prompting import inherit_prompting

PREFIX = "base_model.model."
KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


class Factors(NamedTuple):
    """A layer's update is `b @ a`. The adapter's scale is already in `b`.

    For an adapted parameter, such as fused experts, both have a first dimension with an entry for each expert.
    """

    b: Tensor
    a: Tensor

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


class Parents(NamedTuple):
    """The adapters of a merge, whose settings the merged one takes on."""

    folders: Sequence[Path]
    config: Any


def read_adapter(folder: Path) -> tuple[Any, dict[str, Tensor]]:
    from peft import LoraConfig, PeftConfig

    try:
        config = PeftConfig.from_pretrained(str(folder))
        if (folder / "adapter_model.bin").exists() and not (folder / "adapter_model.safetensors").exists():
            weights = torch.load(folder / "adapter_model.bin", map_location="cpu", weights_only=True)
        else:
            weights = load_file(folder / "adapter_model.safetensors")
    except Exception as error:  # Each file format has its own class.
        raise UserError(f"Cannot read the adapter in {folder}: {first_line(error)} Copy or train it again.") from error
    if not isinstance(config, LoraConfig):
        raise UserError(f"{folder} holds a {config.peft_type.value} adapter. Only LoRA adapters are supported.")
    for option in ("alora_invocation_tokens", "layer_replication", "arrow_config"):
        if getattr(config, option, None):
            raise UserError(f"The adapter in {folder} uses {option}, which is not supported. Train it as plain LoRA.")
    return config, weights


def read_factors(folder: Path) -> tuple[Any, dict[str, Factors]]:
    config, weights = read_adapter(folder)
    refusal = f"{folder} cannot be merged: {{}}, so its update is not the product B·A. Train it as plain LoRA."
    if config.use_dora:
        raise UserError(refusal.replace("{}", "it is a DoRA adapter"))
    if str(config.init_lora_weights).lower() not in ("true", "false", "gaussian", "eva", "orthogonal"):
        raise UserError(refusal.replace("{}", f"its initialisation ({config.init_lora_weights}) changes the base"))
    parts: dict[str, dict[str, Tensor]] = {}
    for key, weight in weights.items():
        if not (match := KEY.fullmatch(key)) or weight.ndim != 2:
            raise UserError(refusal.replace("{}", f"it also holds {key}"))
        parts.setdefault(match[1], {})[match[2]] = weight.float()
    if halves := [layer for layer, part in parts.items() if len(part) < 2]:
        raise UserError(refusal.replace("{}", f"{halves[0]} lacks a factor"))
    rows = {layer: len(part["A"]) for layer, part in parts.items()}
    factors = {}
    for layer, part in parts.items():
        if experts.is_parameter(config, layer):
            possible = experts.parameter_ranks(config, layer, rows)
            if len(possible) != 1:
                raise UserError(f"{folder} cannot be merged: its files do not tell the rank and alpha of {layer}.")
            rank, alpha = possible.pop()
            b, a = experts.by_expert(part["B"], part["A"], rank)
        else:
            rank = rows[layer]
            _, alpha = experts.rank_and_alpha(config, layer)
            b = part["B"]
            a = part["A"]
        factors[layer] = Factors(b * (alpha / (math.sqrt(rank) if config.use_rslora else rank)), a)
    return config, factors


def write_factors(folder: Path, factors: dict[str, Factors], like: Parents) -> None:
    """A standard PEFT adapter of one rank and scale 1. Layers of a lower rank are padded with zeros."""
    from peft import LoraConfig

    rank = max(part.rank for part in factors.values())
    weights = {}
    for layer, part in factors.items():
        b = torch.nn.functional.pad(part.b, (0, rank - part.rank))
        a = torch.nn.functional.pad(part.a, (0, 0, 0, rank - part.rank))
        if a.ndim == 3:
            b, a = experts.as_stored(b, a)
        weights[f"{PREFIX}{layer}.lora_A.weight"] = a.contiguous()
        weights[f"{PREFIX}{layer}.lora_B.weight"] = b.contiguous()
    # Adapters from before experts were fused name each one, and PEFT converts only their short names.
    modules = {re.sub(r".*\.experts\.\d+\.", "", layer) for layer, part in factors.items() if part.a.ndim == 2}
    LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=sorted(modules),
        target_parameters=sorted(like.config.target_parameters or ()) or None,
        base_model_name_or_path=like.config.base_model_name_or_path,
        fan_in_fan_out=like.config.fan_in_fan_out,
        task_type="CAUSAL_LM",
        inference_mode=True,
    ).save_pretrained(str(folder))
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    inherit_prompting(like.folders, folder)
