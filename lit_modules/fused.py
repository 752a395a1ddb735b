"""Linear layers that do the work around them in the same pass over memory."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["none", "gelu", "swish"]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": functional.gelu,
    "swish": functional.silu,
}
IN_PLACE_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": torch.ops.aten.gelu_,
    "swish": torch.ops.aten.silu_,
}


def prepacks(weight: Tensor) -> bool:
    """Tells whether oneDNN's packed layout pays for this weight. In float32, the plain product is the faster."""
    return (
        weight.is_cpu
        and weight.dtype == torch.bfloat16
        and not weight.requires_grad
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


class FusedLinear:
    """Computes one or more layers of the same input as one product, with their outputs side by side.

    It takes the weights as they are when it is built. Built under `torch.no_grad`, it can only predict, and is the
    faster for it. Built otherwise, it passes gradients to the layers, and must be built again after they change.
    """

    def __init__(self, *layers: nn.Linear, dtype: torch.dtype, prepack: bool | None = None) -> None:
        """By default, the weight is packed for oneDNN where that pays."""
        self.weight = _stacked([layer.weight for layer in layers], dtype)
        self.bias = None if layers[0].bias is None else _stacked([layer.bias for layer in layers], dtype)
        self.packed = prepacks(self.weight) and not torch.is_grad_enabled() if prepack is None else prepack
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, None)

    def __call__(self, x: Tensor, activation: Activation = "none") -> Tensor:
        """Gives `activation(layer(x))`."""
        if self.packed:
            # For GELU, the last argument names the approximation.
            algorithm = "none" if activation == "gelu" else ""
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, activation, [], algorithm)
        output = functional.linear(x, self.weight, self.bias)
        return (ACTIVATIONS if output.requires_grad else IN_PLACE_ACTIVATIONS)[activation](output)

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        """Gives `layer(x) + residual`."""
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise.binary(x, residual, self.weight, self.bias, "add")
        return self(x).add_(residual)

    def multiply(self, x: Tensor, gate: Tensor) -> Tensor:
        """Gives `layer(x) * gate`, as a gated feed-forward block needs."""
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise.binary(x, gate, self.weight, self.bias, "mul")
        return self(x).mul_(gate)


def _stacked(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    stacked = (parts[0] if len(parts) == 1 else torch.cat(parts)).to(dtype)
    return stacked if torch.is_grad_enabled() else stacked.detach()
