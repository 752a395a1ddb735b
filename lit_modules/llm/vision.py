"""Photos in the prompts of an image-text model."""

import os.path
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from datamodules.errors import UserError
from datamodules.files.media import open_photo
from datamodules.prompts import Prompt, Slot
from lit_modules.engine.encode import PromptTokenizer
from lit_modules.engine.runner import Runner
from lit_modules.engine.tree import Tokens

BY_HEAD = "aislebench_by_head"


def _by_head(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """For a photo's patches on a CPU, two products a head take half the time of the fused kernel."""
    unmasked = (
        attention_mask is None and not getattr(module, "is_causal", True) and options.get("position_bias") is None
    )
    if not (unmasked and query.is_cpu and query.shape == key.shape):
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    scaled = query * (options.get("scaling") or query.shape[-1] ** -0.5)
    heads = zip(*(tensor.flatten(0, 1).contiguous() for tensor in (scaled, key, value)), strict=True)
    output = torch.stack([(queries @ keys.T).softmax(-1) @ values for queries, keys, values in heads])
    return output.unflatten(0, query.shape[:2]).transpose(1, 2).contiguous(), None


AttentionInterface.register(BY_HEAD, _by_head)
AttentionMaskInterface.register(BY_HEAD, AttentionMaskInterface()["sdpa"])


class _Reached(Exception):
    """The language model is about to run, so the photo has been encoded."""


class Vision:
    """Turns a photo into virtual tokens, by catching what the stock model would hand its language model.

    That serves models for which a photo is only a run of embeddings, such as LLaVA and SmolVLM. One that also
    gives photos their own positions or mask is not `flat`, and gets its processor's inputs a prompt at a time.
    """

    def __init__(self, processor: Any, runner: Runner, tokenizer: PromptTokenizer, split_photos: bool) -> None:
        self.processor = processor
        self.runner = runner
        self.tokenizer = tokenizer
        self.model = runner.model
        photos = processor.image_processor
        if hasattr(photos, "do_image_splitting") and not split_photos:
            photos.do_image_splitting = False
            photos.size = getattr(photos, "max_image_size", photos.size)  # Else it is first enlarged to be split.
        self.placeholder, tokenizer.dropped_before_slot = self._placeholder()
        self.flat = True
        self.clear()

    def _placeholder(self) -> tuple[str, str]:
        """What the chat template writes for a photo, and what it leaves out when a turn opens with one."""
        text = {"type": "text", "text": "\ue000"}
        without, with_photo = (
            self.processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
            for content in ([text], [{"type": "image"}, text])
        )
        start = len(os.path.commonprefix([without, with_photo]))  # noqa: RUF071
        end = len(os.path.commonprefix([without[start:][::-1], with_photo[start:][::-1]]))  # noqa: RUF071
        return with_photo[start : len(with_photo) - end], without[start : len(without) - end]

    def clear(self) -> None:
        self._tokens: dict[Slot, Tokens] = {}
        self._rows: list[Tensor] = []

    def _inputs(self, text: str, slots: Sequence[Slot]) -> Any:
        photos: list[Image.Image | None] = [open_photo(slot.key) for slot in slots]
        if None in photos:
            raise UserError(f"{slots[photos.index(None)].key} can no longer be read. Run the command again.")
        inputs = self.processor(
            text=[text], images=[photos] if photos else None, add_special_tokens=False, return_tensors="pt"
        )
        return inputs.to(self.model.device, self.model.dtype)

    @torch.no_grad()
    def tokens(self, slot: Slot) -> Tokens:
        if slot not in self._tokens:
            inputs = self._inputs(self.placeholder, [slot])
            ids = inputs["input_ids"][0]
            embeddings = self._embeddings(inputs) if self.flat else None
            self._tokens[slot] = ids.tolist()
            if embeddings is not None:
                is_photo = (embeddings != self.model.get_input_embeddings()(ids)).any(-1)
                self._tokens[slot] = torch.where(
                    is_photo, -is_photo.cumsum(0) - sum(map(len, self._rows)), ids
                ).tolist()
                self._rows.append(embeddings[is_photo])
        return self._tokens[slot]

    def _embeddings(self, inputs: Any) -> Tensor | None:
        given: dict[str, Any] = {}

        def catch(module: Any, arguments: tuple, keywords: dict[str, Any]) -> None:
            given.update(keywords)
            raise _Reached

        stock = self.runner.stock_attention
        self.runner.switch_attention(BY_HEAD if stock == "sdpa" else stock)
        with self.model.get_decoder().register_forward_pre_hook(catch, with_kwargs=True), suppress(_Reached):
            self.model(**inputs, use_cache=False)
        embeddings = given.pop("inputs_embeds", None)
        mask = given.pop("attention_mask", None)
        self.flat = (
            embeddings is not None
            and (mask is None or getattr(mask, "ndim", 0) == 2)
            and not any(isinstance(value, Tensor | list | dict) for value in given.values())
        )
        return embeddings[0] if self.flat and embeddings is not None else None

    def fitted(self, prompt: Prompt, limit: int) -> Prompt:
        """The latest photos that fit beside the text and an answer of `limit` tokens."""
        slots = prompt.slots()
        room = self.tokenizer.max_length - limit - len(self.tokenizer.tokens([_without(prompt, set(slots))])[0])
        while slots and (room := room - len(self.tokens(slots[-1])) - 2) >= 0:  # A photo may split a token in two.
            slots.pop()
        if slots and slots == prompt.slots():
            raise UserError("Not even one photo fits beside the prompt and its answer. Raise max_length.")
        return _without(prompt, set(slots))

    def embed(self, codes: Tensor) -> Tensor:
        if len(self._rows) > 1:
            self._rows = [torch.cat(self._rows)]
        return self._rows[0][codes]

    def whole_inputs(self, prompt: Prompt) -> Any:
        """For a model that is not flat. Its processor would obey special tokens in product text, so they are broken."""
        safe = prompt.shortened(
            lambda parts: tuple(part._replace(text=self.tokenizer.defused(part.text)) for part in parts)
        )
        return self._inputs(safe.with_slots(self.tokenizer.text(safe), lambda slot: self.placeholder), safe.slots())


def _without(prompt: Prompt, slots: set[Slot]) -> Prompt:
    return prompt.shortened(lambda parts: tuple(part for part in parts if part.slot not in slots))
