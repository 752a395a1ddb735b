"""Llama's forward pass for prediction on a CPU, with fewer passes over memory than the stock blocks make."""

import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from lit_modules.engine.attention import RowLayout, TreeLayout
from lit_modules.engine.projection import Projection, is_plain_lora

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""A check of logits alone could miss a small difference in bfloat16, so only families known to be alike are tried."""


def can_fuse(model: Any) -> bool:
    config = model.config
    if config.model_type not in FAMILIES or config.hidden_act != "silu" or model.device.type != "cpu":
        return False
    parts = dict(model.named_modules())
    linear = [part for name, part in parts.items() if name.endswith("_proj")]
    norms = [part for name, part in parts.items() if name.endswith("norm")]
    is_stock = all(type(norm).__name__.endswith("RMSNorm") for norm in norms) and type(model.lm_head) is nn.Linear
    return is_stock and all(type(layer) is nn.Linear or is_plain_lora(layer) for layer in linear)


def _return_freed_memory() -> None:
    """glibc would keep the stock weights' memory, and the packed ones would come on top."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _norm(norm: Any, x: Tensor) -> Tensor:
    """Is RMSNorm in three passes, where the stock one takes up to seven."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = length.square_().div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    return (x * scale.to(x.dtype)).mul_(norm.weight)


class _Layer:
    def __init__(self, stock: Any, heads: int, key_heads: int) -> None:
        self.stock = stock
        self.sizes = [heads, key_heads]
        attention = stock.self_attn
        self.query_key_value = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = Projection(attention.o_proj)
        self.gate = Projection(stock.mlp.gate_proj)
        self.up = Projection(stock.mlp.up_proj)
        self.down = Projection(stock.mlp.down_proj)

    def attend(self, hidden: Tensor, cos: Tensor, sin: Tensor, layout: TreeLayout | RowLayout) -> Tensor:
        """`sin` has the signs of the rotation."""
        attention = self.stock.self_attn
        projected = self.query_key_value(_norm(self.stock.input_layernorm, hidden))
        both, value = projected.unflatten(1, (-1, attention.head_dim)).split([sum(self.sizes), self.sizes[1]], 1)
        if hasattr(attention, "q_norm"):
            query, key = both.split(self.sizes, 1)
            both = torch.cat([_norm(attention.q_norm, query), _norm(attention.k_norm, key)], 1)
        rotated = both.roll(attention.head_dim // 2, -1).mul_(sin).addcmul_(both, cos)
        query, key = rotated.split(self.sizes, 1)
        # A layout may keep keys and values, and a view would keep the queries' memory too.
        states = (key.contiguous(), value.contiguous())
        return layout.attend(attention.layer_idx, query, *states, attention.scaling, 0).flatten(1)

    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        hidden = self.output.add(attended, residual)
        normed = _norm(self.stock.post_attention_layernorm, hidden)
        return self.down.add(self.up.multiply(normed, self.gate(normed, "swish")), hidden)


class FusedDecoder:
    """It shares the model's weights, so it takes no more memory, and the stock blocks go on working until `pack`."""

    def __init__(self, model: Any) -> None:
        self.stock = model.model
        config = model.config
        self.layers = [
            _Layer(layer, config.num_attention_heads, config.num_key_value_heads) for layer in self.stock.layers
        ]
        self.head = Projection(model.lm_head)

    def pack(self) -> None:
        """Packing one matrix takes one thread, so a layer's are packed at once."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for layer in self.layers:
                list(pool.map(Projection.pack, (layer.gate, layer.up, layer.down, layer.query_key_value, layer.output)))
                _return_freed_memory()
        self.head.pack()

    @torch.no_grad()
    def __call__(self, inputs: dict[str, Tensor], layout: TreeLayout | RowLayout, wanted: Tensor) -> Tensor:
        """The last layer's feed-forward block sees only the rows whose logits are wanted."""
        hidden = (self.stock.embed_tokens(inputs["input_ids"]) if "input_ids" in inputs else inputs["inputs_embeds"])[0]
        tables = self.stock.rotary_emb(hidden, torch.as_tensor(layout.positions)[None])
        cos, sin = (table[0, :, None] for table in tables)
        sin[..., : sin.shape[-1] // 2].neg_()
        *layers, last = self.layers
        for layer in layers:
            hidden = layer.feed_forward(layer.attend(hidden, cos, sin, layout), hidden)
        hidden = last.feed_forward(last.attend(hidden, cos, sin, layout)[wanted], hidden[wanted])
        return self.head(_norm(self.stock.norm, hidden))
