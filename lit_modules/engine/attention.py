"""Attention for the engine's two layouts of tokens, plugged into stock models through `AttentionInterface`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from lit_modules.engine.cache import KVCache
from lit_modules.engine.kernels import without_cudnn_attention
from lit_modules.engine.sizes import aligned
from lit_modules.engine.tree import Tree

NAME = "aislebench"
EXTRAS = {"softcap": "capped scores", "s_aux": "sinks", "position_bias": "a position bias"}


class UnsupportedAttention(Exception):
    """The model asks for something that the engine's attention does not do."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    layout: "TreeLayout | RowLayout | None" = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        raise UnsupportedAttention("is not handed the layout of the tokens")
    if attention_mask is not None:
        raise UnsupportedAttention("has a mask of its own")
    for option, feature in EXTRAS.items():
        if options.get(option) is not None:
            raise UnsupportedAttention(f"has {feature}")
    if key.shape != value.shape:
        raise UnsupportedAttention("has keys and values of different sizes")
    if getattr(module, "layer_idx", None) is None:
        raise UnsupportedAttention("does not know its layer")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Layouts take and give [tokens, heads, width].
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return layout.attend(module.layer_idx, query, key, value, scale, dropout)[None], None


AttentionInterface.register(NAME, _attention)


def _additive(visible: np.ndarray, groups: int, like: Tensor) -> Tensor:
    """[batch, queries, keys] as a mask for `_by_key_head` queries."""
    hidden = torch.from_numpy(~visible).to(like.device)
    mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    return mask.repeat_interleave(groups, dim=1)[:, None]


def _by_key_head(query: Tensor, batch: int, key_heads: int) -> Tensor:
    """Stack the query heads that share a key head, so that keys are never copied per head."""
    groups = query.shape[1] // key_heads
    width = query.shape[2]
    return query.reshape(batch, -1, key_heads, groups, width).transpose(1, 2).reshape(batch, key_heads, -1, width)


def _by_token(output: Tensor, heads: int) -> Tensor:
    batch, key_heads, _, width = output.shape
    return output.reshape(batch, key_heads, -1, heads // key_heads, width).transpose(1, 2).reshape(-1, heads, width)


class _Blocks:
    """Blocks of a tree's nodes, each with the keys that it may see, padded to one length."""

    def __init__(self, queries: np.ndarray, keys: list[np.ndarray], nodes: np.ndarray, ends: np.ndarray) -> None:
        self._keys = np.zeros((len(keys), aligned(max(map(len, keys)))), dtype=np.int64)
        real = np.zeros(self._keys.shape, dtype=bool)
        for number, block_keys in enumerate(keys):
            self._keys[number, : len(block_keys)] = block_keys
            real[number, : len(block_keys)] = True
        asking = queries[:, :, None]
        self._visible = real[:, None] & (nodes[self._keys][:, None] <= asking) & (asking < ends[self._keys][:, None])
        self._tensors: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return len(self._keys)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """`query` is [blocks, key heads, queries, width]. `key` and `value` have a row per token and key head."""
        blocks, key_heads, queries, width = query.shape
        if self._tensors is None:
            rows = self._keys[:, None] * key_heads + np.arange(key_heads)[:, None]
            mask = _additive(self._visible, queries // self._visible.shape[1], query)
            self._tensors = torch.from_numpy(rows.reshape(-1)).to(query.device), mask
        index, mask = self._tensors
        key, value = (functional.embedding(index, rows).view(blocks, key_heads, -1, width) for rows in (key, value))
        if not query.is_cpu or query.dtype == torch.float32:
            with without_cudnn_attention():
                return functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
        # In bfloat16 and on blocks this small, two products beat the CPU's fused kernel.
        weights = ((query * scale) @ key.mT).add_(mask).softmax(-1)
        return functional.dropout(weights, dropout, training=dropout > 0) @ value


class TreeLayout:
    """One tree, after an optional prefix whose keys and values are known.

    A block of consecutive nodes sees only itself and its first node's ancestors. Attending block by
    block makes the cost grow with the size of the pack, where a dense mask would grow with its square.
    """

    def __init__(self, tree: Tree, prefix: Tensor | None = None, keep: bool = False) -> None:
        """`prefix` is [layers, 2, tokens, key heads, width], as `kept` gives it."""
        self.prefix = prefix
        self._keep = keep
        self.states: list[Tensor] = []
        """If kept: each layer's keys, and then its values."""
        self.layers_seen: list[int] = []
        offset = 0 if prefix is None else prefix.shape[2]
        size = len(tree)
        self.tokens = tree.tokens
        self.positions = tree.depths + offset

        # Blocks grow with depth, which bounds the copies of each key at about four.
        count = -(-size // max(32, int(self.positions.max()) // 6))
        block = aligned(-(-size // count), 8)
        starts = np.arange(0, size, block)
        nodes = np.arange(-offset, size)
        ends = np.concatenate([np.full(offset, size), tree.ends])
        seen = [np.flatnonzero((nodes < start + block) & (ends > start)) for start in starts]
        queries = np.minimum(starts[:, None] + np.arange(block), size - 1)

        # Deep blocks see more keys than shallow ones, so blocks of like depth are padded together.
        lengths = np.array([len(keys) for keys in seen])
        order = np.argsort(lengths)
        batches = np.array_split(order, min(len(order), 1 + int(np.ptp(lengths)) // 80, 4))
        self._batches = [_Blocks(queries[batch], [seen[number] for number in batch], nodes, ends) for batch in batches]
        places = (np.argsort(order)[:, None] * block + np.arange(block)).reshape(-1)[:size]
        self._sorted = torch.from_numpy(queries[order].reshape(-1))
        self._unsorted = torch.from_numpy(places)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        heads = query.shape[1]
        _, key_heads, width = key.shape
        self.layers_seen.append(layer)
        if self._keep:
            self.states += [key, value]
        if self.prefix is not None:
            key = torch.cat([self.prefix[layer, 0], key])
            value = torch.cat([self.prefix[layer, 1], value])
        self._sorted = self._sorted.to(query.device)
        self._unsorted = self._unsorted.to(query.device)
        counts = [len(batch) for batch in self._batches]
        queries = _by_key_head(query.index_select(0, self._sorted), sum(counts), key_heads).split(counts)
        key = key.reshape(-1, width)
        value = value.reshape(-1, width)
        outputs = [
            batch.attend(batch_queries, key, value, scale, dropout)
            for batch, batch_queries in zip(self._batches, queries, strict=True)
        ]
        return _by_token(torch.cat(outputs), heads).index_select(0, self._unsorted)

    def kept(self) -> Tensor:
        return torch.stack(self.states).unflatten(0, (-1, 2))


class RowLayout:
    """A few new tokens for each row of a preallocated cache. The rows share one prefix, stored once."""

    def __init__(self, cache: KVCache, prefix: Tensor | None, feeds: list[list[int]]) -> None:
        counts = np.array([len(feed) for feed in feeds])
        cached = np.array(cache.lengths)
        rows = np.repeat(np.arange(len(feeds)), counts)
        firsts = counts.cumsum() - counts
        steps = np.arange(len(rows)) - firsts[rows]
        self.prefix = prefix
        self.offset = 0 if prefix is None else prefix.shape[2]
        self.tokens = np.concatenate(feeds)
        self.positions = cached[rows] + steps + self.offset

        cache.fit(int((cached + counts).max()))
        states = cache.states()
        self._states = states.unbind()
        key_heads, length = states.shape[2:4]
        most = int(counts.max())
        padded_steps = np.minimum(np.arange(most), counts[:, None] - 1)
        self._visible = np.arange(-self.offset, length) <= (cached[:, None] + padded_steps)[:, :, None]
        places = (rows[:, None] * key_heads + np.arange(key_heads)) * length + (cached[rows] + steps)[:, None]
        self._places, self._padded, self._unpadded = (
            torch.from_numpy(array.reshape(-1)).to(states.device)
            for array in (places, firsts[:, None] + padded_steps, rows * most + steps)
        )
        self._ragged = len(rows) < len(feeds) * most
        self._mask: Tensor | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        keys, values = self._states[2 * layer : 2 * layer + 2]
        rows, key_heads, _, width = keys.shape
        heads = query.shape[1]
        for cached, new in ((keys, key), (values, value)):
            cached.view(-1, width).index_copy_(0, self._places, new.reshape(-1, width))
        if self._mask is None:
            self._mask = _additive(self._visible, heads // key_heads, query)
        query = query * scale
        query = _by_key_head(query.index_select(0, self._padded) if self._ragged else query, rows, key_heads)
        scores = query @ keys.mT
        if self.prefix is None:
            output = scores.add_(self._mask).softmax(-1) @ values
        else:
            shared_keys, shared_values = self.prefix[layer].transpose(1, 2)
            shared = query.transpose(0, 1).reshape(key_heads, -1, width) @ shared_keys.mT
            scores = torch.cat([shared.unflatten(1, (rows, -1)).transpose(0, 1), scores], dim=-1)
            weights = scores.add_(self._mask).softmax(-1)
            shared = weights[..., : self.offset].transpose(0, 1).reshape(key_heads, -1, self.offset) @ shared_values
            output = weights[..., self.offset :].contiguous() @ values
            output += shared.unflatten(1, (rows, -1)).transpose(0, 1)
        output = _by_token(output, heads)
        return output.index_select(0, self._unpadded) if self._ragged else output
