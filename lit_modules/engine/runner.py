"""A causal model's forward pass, on the engine's layouts or on plain rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from lit_modules.engine import attention
from lit_modules.engine.attention import RowLayout, TreeLayout, UnsupportedAttention
from lit_modules.engine.decoder import FusedDecoder, can_fuse
from lit_modules.engine.kernels import without_cudnn_attention
from lit_modules.engine.sizes import Sizes
from lit_modules.engine.tree import Tokens, Tree, packs

UNLIMITED = 2**31
PROBE = [[11, 12, 13, 21, 22, 23, 24, 25], [11, 12, 13, 31, 32, 33]]


class Runner:
    def __init__(self, model: Any, settings: Sizes) -> None:
        self.model = model
        self.settings = settings
        self.precision: Callable[[], AbstractContextManager] = nullcontext
        self.embed: Callable[[Tensor], Tensor] | None = None
        """Gives the embeddings of virtual tokens. The token -1 is its 0, -2 its 1, and so on."""
        self.decoder: FusedDecoder | None = None
        self.token_bytes = 0
        """The size of one token's keys and values, if the model takes trees."""
        self.stock_attention = model.config._attn_implementation
        config = model.config.get_text_config()
        self.rope_switch = _rope_switch(config)
        """Past this length the rotary table changes, for every row of a batch."""
        self.obstacle = self._obstacle_to_trees()
        """Why the model runs on plain rows, if it does."""
        self.max_tree_length = 0 if self.obstacle else min(_window(config), self.rope_switch)
        """The longest sequence for which a tree gives the model's own answer."""

    def path(self, max_length: int) -> dict[str, Any]:
        """How sequences of up to `max_length` tokens are run, and why."""
        if self.obstacle:
            return {"path": "plain", "path_reason": self.obstacle}
        if self.max_tree_length < max_length:
            cause = "the rotary table changes" if self.max_tree_length == self.rope_switch else "attention has a window"
            return {"path": "mixed", "path_reason": f"{cause} at {self.max_tree_length} tokens"}
        return {"path": "tree", "path_reason": None}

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
        vectors = self.embed(self.tensor(codes)).to(embeddings.dtype).index_select(0, self.tensor(places))
        return {"inputs_embeds": embeddings.index_put(tuple(map(self.tensor, virtual.nonzero())), vectors)}

    def logits(self, layout: TreeLayout | RowLayout, wanted: np.ndarray) -> Tensor:
        self.use_attention(ours=True)
        inputs = self.inputs(layout.tokens[None])
        if self.decoder:
            return self.decoder(inputs, layout, self.tensor(wanted))
        with self.precision():
            return self.model(
                **inputs,
                position_ids=self.tensor(layout.positions)[None],
                logits_to_keep=self.tensor(wanted),
                use_cache=False,
                layout=layout,
            ).logits[0]

    @torch.no_grad()
    def fuse(self) -> None:
        """Swaps in the fused decoder if it gives the stock logits. The model may then run nothing but trees."""
        if self.decoder or self.obstacle or not can_fuse(self.model):
            return
        tree = Tree.of(PROBE)
        stock = self.logits(TreeLayout(tree), tree.paths[1][-3:])
        self.decoder = FusedDecoder(self.model)
        if self._agree(self.logits(TreeLayout(tree), tree.paths[1][-3:]), stock):
            self.decoder.pack()
        else:
            self.decoder = None

    def last_logits(self, sequences: Sequence[Tokens], counts: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """Pack by pack: some sequences' numbers, and the logits at their last `counts` tokens, end to end."""
        for pack in packs(sequences, self.settings.pack_tokens):
            chosen = [sequences[number] for number in pack]
            wanted = [counts[number] for number in pack]
            if max(map(len, chosen)) <= self.max_tree_length:
                yield pack, self._tree_logits(chosen, wanted)
                continue
            for batch in self._plain_batches({number: len(sequences[number]) for number in pack}):
                yield batch, self._plain_logits([sequences[n] for n in batch], [counts[n] for n in batch])

    def _plain_batches(self, lengths: dict[int, int]) -> Iterator[list[int]]:
        """Padding would carry a short row past the rotary switch, so no batch has rows on both sides of it."""

        def is_long(number: int) -> bool:
            return lengths[number] > self.rope_switch

        for _, group in groupby(sorted(lengths, key=is_long), key=is_long):
            numbers = list(group)
            rows = max(1, self.settings.pack_tokens // max(lengths[number] for number in numbers))
            for start in range(0, len(numbers), rows):
                yield numbers[start : start + rows]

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
    @without_cudnn_attention()
    def _obstacle_to_trees(self) -> str | None:
        """Tries a small tree against a plain row. Any error but the attention's own refusal is a real one."""
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
        if kinds:
            return f"the model has layers of the kind {', '.join(sorted(kinds))}"
        self.use_attention(ours=True)
        if self.model.config._attn_implementation != attention.NAME:
            return "the model's attention cannot be replaced"
        tree = Tree.of(PROBE)
        layout = TreeLayout(tree, keep=True)
        try:
            packed = self.logits(layout, tree.paths[1][-3:])
        except UnsupportedAttention as refusal:
            return f"the model's attention {refusal}"
        if layout.layers_seen != list(range(config.num_hidden_layers)):
            return "the model's layers do not each attend once"
        if len({state.shape for state in layout.states}) > 1:
            return "the model's layers have keys of different sizes"
        if not self._agree(packed, self._plain_logits(PROBE[1:], [3])):
            return "a tree gives other logits than a plain row"
        self.token_bytes = layout.kept()[:, :, 0].nbytes
        return None

    @cached_property
    def ignores_left_padding(self) -> bool:
        """Some models carry padding into a recurrent state, and some count it among the positions."""
        return self._generates_as_alone(padding=18)

    @cached_property
    def generates_in_batches(self) -> bool:
        """RWKV's cached steps mix up the rows of a batch."""
        return self.ignores_left_padding or self._generates_as_alone(padding=0)

    def _generates_as_alone(self, padding: int) -> bool:
        row = [11, 12, 13, 21, 22, 23]
        mate = [31] * (padding + len(row))

        def first_rows_logits(rows: list[Tokens]) -> Tensor:
            output = self.stock_generate(
                **self.inputs(rows),
                attention_mask=self.tensor(rows).ne(0).long(),
                max_new_tokens=2,
                prefix_allowed_tokens_fn=lambda *_: [24],  # Else rounding could choose another token.
                return_dict_in_generate=True,
                output_logits=True,
            )
            return torch.stack(output.logits)[:, 0]

        return self._agree(first_rows_logits([[0] * padding + row, mate]), first_rows_logits([row]))

    def stock_generate(self, **options: Any) -> Any:
        self.use_attention(ours=False)
        self.model.generation_config = GenerationConfig()  # The model's own may sample or penalise repeats.
        with self.precision(), without_cudnn_attention():
            return self.model.generate(**options, pad_token_id=0)

    def _agree(self, logits: Tensor, expected: Tensor) -> bool:
        exact = self.model.dtype == torch.float32 and not getattr(self.model, "is_quantized", False)
        tolerance = (1e-3 if exact else 0.15) * expected.float().norm()
        return logits.shape == expected.shape and bool((logits.float() - expected.float()).norm() <= tolerance)


def _window(config: Any) -> int:
    """Past a window some keys are hidden."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return (slides and getattr(config, "sliding_window", None)) or UNLIMITED


def _rope_switch(config: Any) -> int:
    parameters = getattr(config, "rope_parameters", None) or {}
    # Some models have a set of parameters for each kind of layer.
    tables = [table for table in (parameters, *parameters.values()) if isinstance(table, dict)]
    switches = [config.max_position_embeddings for table in tables if table.get("rope_type") == "dynamic"]
    switches += [table["original_max_position_embeddings"] for table in tables if table.get("rope_type") == "longrope"]
    return min(switches, default=UNLIMITED)
