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


def can_pack(weight: Tensor) -> bool:
    """Tells whether oneDNN has a packed layout for this weight. It pays most for the few rows of a decoding step."""
    if not (weight.is_cpu and not weight.requires_grad and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def prepacks(weight: Tensor) -> bool:
    """Tells whether packing pays for many rows at once. In float32, the plain product is then as fast."""
    return weight.dtype == torch.bfloat16 and can_pack(weight)


class FusedLinear:
    """Computes one or more layers of the same input as one product, with their outputs side by side.

    It takes the weights as they are when it is built. Built under `torch.no_grad`, it can only predict, and is the
    faster for it. Built otherwise, it passes gradients to the layers, and must be built again after they change.
    """

    def __init__(self, *layers: nn.Linear, dtype: torch.dtype, prepack: bool | None = None) -> None:
        """By default, the weight is packed for oneDNN where that pays."""
        self.weight = _stacked([layer.weight for layer in layers], dtype)
        self.bias = None if layers[0].bias is None else _stacked([layer.bias for layer in layers], dtype)
        self.packed = False
        if prepacks(self.weight) and not torch.is_grad_enabled() if prepack is None else prepack:
            self.reorder()

    def reorder(self) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, None)
        self.packed = True

    def product(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def __call__(self, x: Tensor, activation: Activation = "none") -> Tensor:
        """Gives `activation(layer(x))`."""
        if self.packed:
            # For GELU, the last argument names the approximation.
            algorithm = "none" if activation == "gelu" else ""
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, activation, [], algorithm)
        output = self.product(x)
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
