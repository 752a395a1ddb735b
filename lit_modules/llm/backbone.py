"""A causal model and its adapter, on the device and in the precision where they stay."""

from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
)

from datamodules.errors import UserError
from lit_modules.adapters.lora import merge_lora, new_lora, stored_lora
from lit_modules.adapters.prompting import adapter_tokenizer, answers_after_generation_prompt, mark_template_position
from lit_modules.engine.decoder import can_fuse
from lit_modules.engine.encode import PromptTokenizer
from lit_modules.engine.runner import Runner
from lit_modules.engine.sizes import activation_bytes, fitted
from lit_modules.hardware import device_of, dtype_of, mixed_precision
from lit_modules.llm.linear import fuse_adapter, prepack
from lit_modules.llm.vision import Vision
from lit_modules.pretrained import Pretrained
from lit_modules.quantization import eight_bit_config
from lit_modules.settings import LanguageModelSettings


class Backbone:
    """Not a torch module, so that no Trainer moves it, casts it or writes it into a checkpoint."""

    def __init__(self, pretrained: Pretrained, settings: LanguageModelSettings, for_photos: bool = False) -> None:
        self.settings = settings
        self.name = pretrained.name
        tokenizer = pretrained.tokenizer()
        kind = AutoModelForCausalLM
        self._processor = None
        config = pretrained.load(AutoConfig)
        # Some image-text models also load as causal ones, which spares a text task their processor.
        if hasattr(config, "vision_config") and (for_photos or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
            from transformers import AutoModelForImageTextToText, AutoProcessor

            kind = AutoModelForImageTextToText
            self._processor = pretrained.load(AutoProcessor)
        self.model, report = pretrained.load(
            kind,
            dtype=getattr(torch, dtype_of(settings)),
            device_map={"": device_of(settings)},
            output_loading_info=True,
            **({"quantization_config": eight_bit_config(config)} if settings.load_in_8bit else {}),
        )
        config = self.model.config.get_text_config()
        # Many saved configs carry an `is_decoder` that their architecture never reads.
        if report["missing_keys"] or (hasattr(type(config), "is_decoder") and not config.is_decoder):
            raise UserError(
                f"'{pretrained.name}' is not a whole causal language model. "
                "Pass one to --model, or use --method bert for an encoder and --method t5 for an encoder-decoder."
            )
        ends = self.model.generation_config.eos_token_id
        self._end_tokens = ends if isinstance(ends, list) else [ends]
        max_length = min(settings.max_length, getattr(config, "max_position_embeddings", None) or settings.max_length)
        self.tokenizer = PromptTokenizer(tokenizer, max_length, self._end_tokens, self._processor)
        self.engine = settings.engine
        self._short_of_memory = False
        if self.model.device.type == "cuda":
            free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            each = activation_bytes(config, self.model.dtype.itemsize)
            self.engine, self._short_of_memory = fitted(settings.engine, free, each, self.tokenizer.max_length)
        self.runner = Runner(self.model, self.engine)
        self.adapted: Any = None
        self.sharded = False

    @cached_property
    def vision(self) -> Vision:
        if not (self._processor and self.tokenizer.is_chat):
            raise UserError(
                f"'{self.name}' cannot see photos. Pass an image-text model with a chat template to --model, "
                "or to summaries.model if it is only to summarise them."
            )
        vision = Vision(self._processor, self.runner, self.tokenizer, self.settings.split_photos)
        self.tokenizer.slot_tokens = vision.tokens
        self.runner.embed = vision.embed
        return vision

    def new_adapter(self) -> None:
        self._use(new_lora(self.model, self.settings.lora))

    def load_adapter(self, folder: Path) -> None:
        self._use(stored_lora(self.model, folder))

    def save_adapter(self, folder: Path) -> None:
        self.adapted.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)

    def save_prompting(self, folder: Path) -> None:
        if self.tokenizer.template and self.tokenizer.template.moves_answer:
            mark_template_position(folder)

    def restore_prompting(self, folder: Path) -> None:
        """Prompts get the tokenizer, the template and the place of the answer that a checkpoint was trained with."""
        base = self.tokenizer.stock
        tokenizer = adapter_tokenizer(folder, base)
        after_generation_prompt = answers_after_generation_prompt(folder)
        if tokenizer is not base:
            self._check_tokenizer(tokenizer, folder)
        elif not (after_generation_prompt and self.tokenizer.template and self.tokenizer.template.moves_answer):
            return
        if self._processor:
            self._processor.tokenizer = tokenizer
            if tokenizer.chat_template not in (None, base.chat_template):
                self._processor.chat_template = tokenizer.chat_template
        max_length = self.tokenizer.max_length
        self.tokenizer = PromptTokenizer(
            tokenizer, max_length, self._end_tokens, self._processor, after_generation_prompt
        )

    def _check_tokenizer(self, tokenizer: Any, folder: Path) -> None:
        rows = self.model.config.get_text_config().vocab_size
        # Some published tokenizers already have a few tokens beyond their model's embedding.
        if len(tokenizer) > max(rows, len(self.tokenizer.stock)):
            raise UserError(
                f"The tokenizer in {folder} has {len(tokenizer)} tokens, but the model embeds only {rows}. "
                "Save the adapter with save_embedding_layers=True."
            )

    def _use(self, adapted: Any) -> None:
        self.adapted = adapted
        self.runner.precision = partial(mixed_precision, self.settings)
        for module in self.model.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                module.cast_input_dtype_enabled = False  # Autocast would only cast it back.
        fuse_adapter(self.model)
        self.save_memory()
        self.model.eval()

    def save_memory(self) -> None:
        if self.settings.gradient_checkpointing or self._short_of_memory:
            self.model.activation_checkpointing_enable()

    def shard(self, mesh: Any) -> None:
        """Spread the layers' frozen weights over the processes. The adapter and the embeddings stay whole in each."""
        from torch.distributed.fsdp import fully_shard

        if self.sharded:
            return
        if self.runner.rope_switch < self.tokenizer.max_length:  # Processes would make unequal numbers of passes.
            raise UserError(
                f"The rotary table of '{self.name}' changes after {self.runner.rope_switch} tokens, which fsdp "
                "cannot follow. Lower max_length to that, or use --strategy ddp."
            )
        layers = max(
            (part for part in self.model.get_decoder().modules() if isinstance(part, torch.nn.ModuleList)), key=len
        )
        frozen = {weight for name, weight in layers.named_parameters() if "lora_" not in name}
        whole = set(self.model.parameters()) - frozen
        for module in (*layers, self.model):
            fully_shard(module, mesh=mesh, ignored_params=whole)
        self.sharded = True

    def merge_adapter(self) -> None:
        """Add the adapter into the weights, where it costs no time. 8-bit weights are too coarse to hold it."""
        if self.adapted is not None and not getattr(self.model, "is_quantized", False):
            merge_lora(self.adapted, self.model)
            self.adapted = None
            self.runner.precision = nullcontext

    def export(self, folder: Path) -> None:
        """As a stock model that decodes greedily and stops where it was taught to."""
        self.merge_adapter()
        self.runner.use_attention(ours=False)
        vars(self.model).pop("peft_config", None)
        self.model.generation_config = GenerationConfig(
            eos_token_id=sorted(self.tokenizer.ends), pad_token_id=self.tokenizer.end
        )
        self.model.save_pretrained(folder)
        (self._processor or self.tokenizer.stock).save_pretrained(folder)

    def for_prediction(self) -> None:
        """In float32 the fused decoder takes a plain adapter as it is. Any other is merged first."""
        only_trees = self.runner.max_tree_length >= self.tokenizer.max_length
        keeps_adapter = self.model.dtype == torch.float32 and can_fuse(self.model)
        if only_trees and keeps_adapter:
            self.runner.fuse()
        if not self.runner.decoder:
            self.merge_adapter()
        if only_trees and not keeps_adapter:
            self.runner.fuse()
        # Other models may read a layer's weight directly.
        if self.adapted is None and self.runner.max_tree_length and not self.runner.decoder:
            prepack(self.model)
