"""Two ways through an encoder with the same logits: transformers' own, and one without padding."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from lit_modules.fused import FusedLinear


class Row(NamedTuple):
    """One example as the encoder reads it."""

    token_ids: list[int]
    type_ids: list[int]
    word_starts: list[int] | None = None
    """For tagging, the position of each word's first token. Otherwise the row has one output."""
    cut: bool = False

    @property
    def outputs(self) -> int:
        return len(self.word_starts) if self.word_starts else 1


Forward = Callable[[Sequence[Row]], Tensor]
"""Gives float32 logits: a line for each row, or for each word of each row."""


class StockForward:
    """Runs any encoder through transformers, on padded rows."""

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        self.network = network
        self.dtype = dtype

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        config = self.network.config
        inputs = {
            "input_ids": self._padded([row.token_ids for row in rows], config.pad_token_id or 0),
            "attention_mask": self._padded([[1] * len(row.token_ids) for row in rows], 0),
        }
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = self._padded([row.type_ids for row in rows], 0)
        with torch.autocast(self.network.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            logits = self.network(**inputs).logits.float()
        if rows[0].word_starts is None:
            return logits
        return torch.cat([line[row.word_starts] for line, row in zip(logits, rows, strict=True)])

    def _padded(self, rows: list[list[int]], filler: int) -> Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), True, filler).to(self.network.device)


class PackedForward:
    """Runs a BERT or a RoBERTa on rows laid end to end. Its last layer computes only the outputs that are read.

    Neighbours of one length attend in one call, so rows should be sorted by length. Like its `FusedLinear` layers, it
    takes the weights as they are when it is built.
    """

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        self.network = network
        self.dtype = dtype
        heads = network.config.num_attention_heads
        self.layers = [_Layer(layer, heads, dtype) for layer in network.base_model.encoder.layer]

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        lengths = [len(row.token_ids) for row in rows]
        runs = [(len(list(run)), length) for length, run in groupby(lengths)]
        offsets = list(accumulate(lengths[:-1], initial=0))
        hidden = self._embed(rows)
        *layers, last = self.layers
        for layer in layers:
            hidden = layer.feed_forward(layer.attend(hidden, runs), hidden)
        if rows[0].word_starts is None:
            first = hidden[offsets]
            output = last.feed_forward(last.attend_from_first(first, hidden, runs), first).float()[:, None]
            pooler = self.network.base_model.pooler
            return self.network.classifier(pooler(output) if pooler else output)
        read = [offset + start for offset, row in zip(offsets, rows, strict=True) for start in row.word_starts or ()]
        output = last.feed_forward(last.attend(hidden, runs)[read], hidden[read])
        return self.network.classifier(output.float())

    def _embed(self, rows: Sequence[Row]) -> Tensor:
        embeddings = self.network.base_model.embeddings
        # RoBERTa's positions begin after its padding index.
        start = getattr(embeddings, "padding_idx", -1) + 1
        columns = {
            "input_ids": (row.token_ids for row in rows),
            "position_ids": (range(start, start + len(row.token_ids)) for row in rows),
            "token_type_ids": (row.type_ids for row in rows),
        }
        inputs = {name: torch.tensor([list(chain.from_iterable(column))]) for name, column in columns.items()}
        inputs["token_type_ids"].clamp_(max=self.network.config.type_vocab_size - 1)
        return embeddings(**inputs)[0].to(self.dtype)


class _Layer:
    """One post-norm transformer layer. `runs` gives the count and the length of each run of equally long rows."""

    def __init__(self, layer: Any, heads: int, dtype: torch.dtype) -> None:
        self.stock = layer
        self.heads = heads
        attention = layer.attention.self
        self.query_key_value = FusedLinear(attention.query, attention.key, attention.value, dtype=dtype)
        self.attention_output = FusedLinear(layer.attention.output.dense, dtype=dtype)
        self.up = FusedLinear(layer.intermediate.dense, dtype=dtype)
        self.down = FusedLinear(layer.output.dense, dtype=dtype)

    def attend(self, hidden: Tensor, runs: list[tuple[int, int]]) -> Tensor:
        outputs = []
        for run in _split(self.query_key_value(hidden), runs):
            query, key, value = run.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            output = functional.scaled_dot_product_attention(query, key, value)
            outputs.append(output.transpose(1, 2).reshape(-1, hidden.shape[-1]))
        return torch.cat(outputs)

    def attend_from_first(self, first: Tensor, hidden: Tensor, runs: list[tuple[int, int]]) -> Tensor:
        """Gives the attention of each row's first token, without computing any keys or values.

        With one query to a row, it is cheaper to take the query back through the key's weights, and to apply the
        value's weights after the mean. The key's bias adds the same to every score, so the softmax drops it.
        """
        attention = self.stock.attention.self
        query = attention.query(first.float()).unflatten(-1, (self.heads, -1))
        key_weight = attention.key.weight.unflatten(0, (self.heads, -1))
        value_weight = attention.value.weight.unflatten(0, (self.heads, -1))
        probes = torch.einsum("rhd,hdw->rhw", query * query.shape[-1] ** -0.5, key_weight)
        means = [
            (probe @ run.mT).softmax(-1) @ run
            for probe, run in zip(probes.split([count for count, _ in runs]), _split(hidden.float(), runs), strict=True)
        ]
        output = torch.einsum("rhw,hdw->rhd", torch.cat(means), value_weight).flatten(1) + attention.value.bias
        return output.to(hidden.dtype)

    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        """Gives the layer's output from its attention and its input."""
        hidden = _norm(self.stock.attention.output.LayerNorm, self.attention_output.add(attended, residual))
        return _norm(self.stock.output.LayerNorm, self.down.add(self.up(hidden, "gelu"), hidden))


def _split(tokens: Tensor, runs: list[tuple[int, int]]) -> list[Tensor]:
    parts = tokens.split([count * length for count, length in runs])
    return [part.unflatten(0, run) for part, run in zip(parts, runs, strict=True)]


def _norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return functional.layer_norm(x, norm.normalized_shape, norm.weight.to(x.dtype), norm.bias.to(x.dtype), norm.eps)


@torch.no_grad()
def fastest_forward(network: Any, probe: Sequence[Row]) -> type[PackedForward] | type[StockForward]:
    """Gives the packed way if it has the stock logits on the rows `probe`."""
    try:
        logits = PackedForward(network, torch.float32)(probe)
    except (AttributeError, TypeError, RuntimeError, IndexError):  # Another architecture has other parts.
        return StockForward
    expected = StockForward(network, torch.float32)(probe)
    same = logits.shape == expected.shape and (logits - expected).abs().max() <= 1e-4 * expected.abs().max()
    return PackedForward if same else StockForward
