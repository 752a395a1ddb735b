"""A causal model's forward pass, on the engine's layouts or on plain rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_modules.engine import attention
from lit_modules.engine.attention import RowLayout, TreeLayout
from lit_modules.engine.tree import Tokens, Tree, packs
from lit_modules.settings import EngineSettings


class Runner:
    def __init__(self, model: Any, settings: EngineSettings) -> None:
        self.model, self.settings = model, settings
        self.precision: Callable[[], AbstractContextManager] = nullcontext
        self.embed: Callable[[Tensor], Tensor] | None = None
        """Gives the embeddings of virtual tokens. The token -1 is its 0, -2 its 1, and so on."""
        self.token_bytes = 0
        """The size of one token's keys and values, if the model takes trees."""
        self.stock_attention = model.config._attn_implementation
        self.reach = _reach(model.config.get_text_config()) if self._agrees_with_plain_rows() else 0
        """The longest sequence for which a tree gives the model's own answer."""

    def use_attention(self, ours: bool) -> None:
        self.switch_attention(attention.NAME if ours else self.stock_attention)

    def switch_attention(self, name: str) -> None:
        if self.model.config._attn_implementation != name:
            self.model.set_attn_implementation(name)

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.model.device)

    def inputs(self, rows: Any) -> dict[str, Tensor]:
        ids = np.asarray(rows)
        if not (virtual := ids < 0).any():
            return {"input_ids": self.tensor(ids)}
        assert self.embed
        codes, places = np.unique(-1 - ids[virtual], return_inverse=True)
        embeddings = self.model.get_input_embeddings()(self.tensor(np.maximum(ids, 0)))
        own = self.embed(self.tensor(codes)).to(embeddings.dtype).index_select(0, self.tensor(places))
        return {"inputs_embeds": embeddings.index_put(tuple(map(self.tensor, virtual.nonzero())), own)}

    def logits(self, layout: TreeLayout | RowLayout, wanted: np.ndarray) -> Tensor:
        self.use_attention(ours=True)
        inputs = self.inputs(layout.tokens[None])
        with self.precision():
            return self.model(
                **inputs,
                position_ids=self.tensor(layout.positions)[None],
                logits_to_keep=self.tensor(wanted),
                use_cache=False,
                layout=layout,
            ).logits[0]

    def last_logits(self, sequences: Sequence[Tokens], counts: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """Pack by pack: some sequences' numbers, and the logits at their last `counts` tokens, end to end."""
        for pack in packs(sequences, self.settings.pack_tokens):
            chosen, wanted = [sequences[number] for number in pack], [counts[number] for number in pack]
            if max(map(len, chosen)) <= self.reach:
                yield pack, self._tree_logits(chosen, wanted)
                continue
            rows = max(1, self.settings.pack_tokens // max(map(len, chosen)))
            for start in range(0, len(pack), rows):
                part = slice(start, start + rows)
                yield pack[part], self._plain_logits(chosen[part], wanted[part])

    def _tree_logits(self, sequences: list[Tokens], counts: list[int]) -> Tensor:
        tree = Tree.of(sequences)
        wanted = np.concatenate([path[-count:] for path, count in zip(tree.paths, counts, strict=True)])
        return self.logits(TreeLayout(tree), wanted)

    def _plain_logits(self, sequences: list[Tokens], counts: list[int]) -> Tensor:
        self.use_attention(ours=False)
        longest = max(map(len, sequences))
        # A causal model never looks at padding on the right.
        padded = np.array([sequence + [0] * (longest - len(sequence)) for sequence in sequences])
        inputs = self.inputs(padded)
        with self.precision():
            logits = self.model(**inputs, attention_mask=self.tensor(np.ones_like(padded)), use_cache=False).logits
        ends = map(len, sequences)
        return torch.cat([row[end - count : end] for row, end, count in zip(logits, ends, counts, strict=True)])

    @torch.no_grad()
    def _agrees_with_plain_rows(self) -> bool:
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or [])
        if getattr(self.model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
            return False
        sequences = [[11, 12, 13, 21, 22, 23, 24, 25], [11, 12, 13, 31, 32, 33]]
        tree = Tree.of(sequences)
        layout = TreeLayout(tree, keep=True)
        try:
            packed = self.logits(layout, tree.paths[1][-3:]).float()
            self.token_bytes = layout.kept()[:, :, 0].nbytes
        except Exception:  # Whatever a model trips over here, its own attention will still serve.
            return False
        plain = self._plain_logits(sequences[1:], [3]).float()
        exact = self.model.dtype == torch.float32 and not getattr(self.model, "is_quantized", False)
        close = bool((packed - plain).norm() <= (1e-3 if exact else 0.15) * plain.norm())
        return close and layout.layers_seen == list(range(config.num_hidden_layers))


def _reach(config: Any) -> int:
    """Past a window some keys are hidden, and past its trained length a dynamic rotary table changes."""
    limits = [2**31]
    if "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"]):
        limits.append(getattr(config, "sliding_window", None) or 2**31)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        limits.append(rope.get("original_max_position_embeddings") or config.max_position_embeddings)
    return min(limits)
