"""A LoRA adapter's files, read and written without its base model."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from datamodules.errors import UserError, first_line

KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


class Factors(NamedTuple):
    """A layer's update is `b @ a`. The adapter's scale is already in `b`."""

    b: Tensor
    a: Tensor


def read_adapter(folder: Path) -> tuple[Any, dict[str, Tensor]]:
    from peft import LoraConfig, PeftConfig

    try:
        config = PeftConfig.from_pretrained(str(folder))
        if (folder / "adapter_model.bin").exists():
            weights = torch.load(folder / "adapter_model.bin", map_location="cpu", weights_only=True)
        else:
            weights = load_file(folder / "adapter_model.safetensors")
    except Exception as error:  # Each file format has its own class.
        raise UserError(f"Cannot read the adapter in {folder}: {first_line(error)} Copy or train it again.") from error
    if not isinstance(config, LoraConfig):
        raise UserError(f"{folder} holds a {config.peft_type.value} adapter. Only LoRA adapters are supported.")
    return config, weights


def read_factors(folder: Path) -> tuple[Any, dict[str, Factors]]:
    from peft.utils.other import get_pattern_key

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
    factors = {}
    for layer, part in parts.items():
        if len(part) < 2:
            raise UserError(refusal.replace("{}", f"{layer} lacks a factor"))
        rank = len(part["A"])
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern.keys(), layer), config.lora_alpha)
        factors[layer] = Factors(part["B"] * (alpha / (math.sqrt(rank) if config.use_rslora else rank)), part["A"])
    return config, factors


def write_factors(folder: Path, factors: dict[str, Factors], like: Any) -> None:
    """A standard PEFT adapter of one rank and scale 1. Layers of a lower rank are padded with zeros."""
    from peft import LoraConfig

    rank = max(len(a) for _, a in factors.values())
    weights = {}
    for layer, (b, a) in factors.items():
        weights[f"base_model.model.{layer}.lora_A.weight"] = torch.nn.functional.pad(
            a, (0, 0, 0, rank - len(a))
        ).contiguous()
        weights[f"base_model.model.{layer}.lora_B.weight"] = torch.nn.functional.pad(b, (0, rank - len(a))).contiguous()
    LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=sorted(factors),
        base_model_name_or_path=like.base_model_name_or_path,
        fan_in_fan_out=like.fan_in_fan_out,
        task_type="CAUSAL_LM",
        inference_mode=True,
    ).save_pretrained(str(folder))
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
