"""A frozen model's linear layers, laid out as the CPU's kernels want them."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_modules.fused import FusedLinear, can_pack

BLOCK_WEIGHTS = 2**16
"""So many are checked at a time, which stay in the CPU's cache."""
HALF_ERROR = 2**-25
"""Half the step between float16's smallest numbers, which is the most that it loses of a bfloat16 weight."""


def is_plain_lora(layer: Any) -> bool:
    """Tells whether the layer is PEFT's, and adds nothing but B·A to an unquantised, frozen one."""
    if type(layer).__module__ != "peft.tuners.lora.layer" or type(layer).__name__ != "Linear":
        return False
    base = layer.base_layer
    has_own_bias = layer.lora_B["default"].bias is not None or (base.bias is not None and base.bias.requires_grad)
    return type(base) is nn.Linear and not layer.lora_variant and not has_own_bias


def _fits_half(weight: Tensor) -> bool:
    """Models are mostly published in 16 bits, and then lose nothing by being stored so."""
    if weight.dtype != torch.float32 or "fbgemm" not in torch.backends.quantized.supported_engines:
        return False
    blocks = weight.flatten().split(BLOCK_WEIGHTS)
    return can_pack(weight) and all(block.half().float().sub_(block).abs_().max() <= HALF_ERROR for block in blocks)


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    if not is_plain_lora(layer):
        return layer.weight.new_zeros(0, layer.in_features), layer.weight.new_zeros(layer.out_features, 0)
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]


class Projection(FusedLinear):
    """It leaves its layers with views of its own weight, so only one copy is in memory. It can only predict."""

    @torch.no_grad()
    def __init__(self, *layers: Any) -> None:
        self._bases = [getattr(layer, "base_layer", layer) for layer in layers]
        super().__init__(*self._bases, dtype=self._bases[0].weight.dtype, prepack=False)
        for base, rows in zip(self._bases, self.weight.split([base.out_features for base in self._bases]), strict=True):
            if len(layers) > 1:
                base.weight = nn.Parameter(rows, requires_grad=False)
        downs, ups = zip(*map(_factors, layers), strict=True)
        self._down = torch.cat(downs).T.contiguous()
        self._up = torch.block_diag(*ups).T.contiguous()
        self._halves: Any = None

    def product(self, x: Tensor) -> Tensor:
        if self._halves is None:
            output = super().product(x)
        else:
            output = torch.ops.quantized.linear_dynamic_fp16(x, self._halves)
        return output.addmm_(x @ self._down, self._up) if len(self._up) else output

    @torch.no_grad()
    def pack(self) -> None:
        """Where there is a faster layout, it takes that and empties its layers.

        A decoding step is bound by reading the weights. FBGEMM reads them in 16 bits and computes in float32.
        An adapter then stays apart, since the sum would not fit 16 bits.
        """
        if _fits_half(self.weight):
            self._halves = torch.ops.quantized.linear_prepack_fp16(self.weight, self.bias)
            self.weight = self.weight.new_empty(0)
        elif can_pack(self.weight):
            self.weight = self.weight.addmm(self._up.T, self._down.T) if len(self._up) else self.weight
            self.reorder()
        else:
            return
        for base in self._bases:
            base.weight = nn.Parameter(base.weight.new_empty(0), requires_grad=False)
