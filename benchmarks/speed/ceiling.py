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

    def __init__(self, runner: Any) -> None:
        self.total = 0
        model = runner.model
        self._runner = runner
        self._head = model.get_output_embeddings().weight.numel()
        sizes = {
            name: weight.numel()
            for name, layer in model.get_decoder().named_modules()
            for weight in layer.parameters(False)
            if weight.ndim == 2 and not isinstance(layer, torch.nn.Embedding)
        }
        self._body = sum(sizes.values())
        last = f"layers.{model.config.get_text_config().num_hidden_layers - 1}."
        self._tail = sum(size for name, size in sizes.items() if name.startswith((f"{last}mlp", f"{last}self_attn.o_")))
        self._logits = runner.logits
        runner.logits = self._counted

    def _counted(self, layout: Any, wanted: Any) -> torch.Tensor:
        logits = self._logits(layout, wanted)
        passes = 2 if logits.requires_grad else 1  # Frozen weights need no gradient of their own.
        skipped = (len(layout.tokens) - len(wanted)) * self._tail if self._runner.decoder else 0
        self.total += 2 * passes * (len(layout.tokens) * self._body - skipped + len(wanted) * self._head)
        return logits
