"""Faster ways through a model's linear layers, with the same result."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_modules.engine.projection import Projection, is_plain_lora
from lit_modules.fused import prepacks


class LowRank(torch.autograd.Function):
    """`x·Wᵀ + (dropped·Aᵀ)·Bᵀ`, with each sum done inside a matrix product.

    PEFT scales and adds in passes of their own, which take a fifth of a small model's training step.
    """

    @staticmethod
    def forward(
        context: Any, x: Tensor, dropped: Tensor | None, base: nn.Linear, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        a = a.to(x.dtype)
        b = (b * scale).to(x.dtype)
        seen = x if dropped is None else dropped
        low = seen @ a.T
        context.save_for_backward(seen, low, a, b)
        context.weight = base.weight
        context.scale = scale
        return nn.functional.linear(x, base.weight, base.bias).addmm_(low, b.T)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        seen, low, a, b = context.saved_tensors
        needs_x, needs_dropped, _, needs_a, needs_b, _ = context.needs_input_grad
        through = grad_output @ b
        to_x = grad_output @ context.weight if needs_x else None
        if to_x is not None and not needs_dropped:
            to_x.addmm_(through, a)
        return (
            to_x,
            through @ a if needs_dropped else None,
            None,
            (through.T @ seen).float() if needs_a else None,
            (grad_output.T @ low).float().mul_(context.scale) if needs_b else None,
            None,
        )


def _adapted(layer: Any, x: Tensor) -> Tensor:
    base = layer.base_layer
    dropout = layer.lora_dropout["default"]
    rows = x.flatten(0, -2).to(base.weight.dtype)
    dropped = dropout(rows) if layer.training and isinstance(dropout, nn.Dropout) and dropout.p else None
    factors = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return LowRank.apply(rows, dropped, base, *factors, layer.scaling["default"]).unflatten(0, x.shape[:-1])


def fuse_adapter(model: nn.Module) -> None:
    """Applies to plain LoRA on unquantised, frozen layers. Any other layer keeps PEFT's way."""
    for layer in filter(is_plain_lora, model.modules()):
        vars(layer)["forward"] = partial(_adapted, layer)


def prepack(model: nn.Module) -> None:
    """Lays bfloat16 weights out once as the CPU's kernel wants them. The model can then only predict."""
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() and prepacks(layer.weight.detach()):
            fused = Projection(layer)
            fused.pack()
            vars(layer)["forward"] = fused
