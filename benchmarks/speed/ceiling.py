"""The fastest that this machine multiplies matrices, and how much of that a job uses."""

import time
from typing import Any

import torch


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """In operations per second: the best of many tries on large matrices."""
    side = 8192 if device.type == "cuda" else 1024
    best = 0.0
    rows, weight = torch.randn(2, side, side, device=device, dtype=dtype)
    for _ in range(200):
        start = clock(device)
        torch.nn.functional.linear(rows, weight)
        best = max(best, 2 * side**3 / (clock(device) - start))
    return best


class Operations:
    """Counts the frozen weights' matrix products that a model really does. Attention and LoRA's own do not count."""

    def __init__(self, model: Any) -> None:
        self.total = 0
        self._head = model.get_output_embeddings().weight.numel()
        layers = (layer for layer in model.get_decoder().modules() if not isinstance(layer, torch.nn.Embedding))
        self._body = sum(weight.numel() for layer in layers for weight in layer.parameters(False) if weight.ndim == 2)
        model.register_forward_hook(self._count, with_kwargs=True)

    def _count(self, model: Any, arguments: tuple, inputs: dict[str, Any], output: Any) -> None:
        tokens = inputs["input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"].shape[:2].numel()
        passes = 2 if output.logits.requires_grad else 1  # Frozen weights need no gradient of their own.
        self.total += 2 * passes * (tokens * self._body + output.logits.shape[:2].numel() * self._head)
