"""Real architectures, shrunk and given random weights, for runs that need no download."""

from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from datamodules.demo.catalogue import catalogue
from datamodules.errors import unknown
from datamodules.files.cache import built_once, cache_folder
from datamodules.hashing import digest_files

SIZE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {**SIZE, "num_key_value_heads": 2, "initializer_range": 0.1}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.1}),
    "bert": ("BertModel", SIZE),
    "dinov2": ("Dinov2Model", {**SIZE, "image_size": 28}),
    "llava": ("LlavaForConditionalGeneration", {"image_token_id": 4, "vision_feature_layer": -1}),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
    ),
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<turn>{{ turn.role }}\n{{ turn.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
PHOTO_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ turn.content }}",
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}",
)
PHOTO_SIZE = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}


def tiny_model(architecture: str) -> Path:
    if architecture not in ARCHITECTURES:
        raise unknown("random model", architecture, ARCHITECTURES)
    folder = cache_folder("models") / f"{architecture}-{digest_files([Path(__file__)])}"
    return built_once(folder, partial(_build, architecture))


def _build(architecture: str, folder: Path) -> None:
    import torch
    import transformers

    tokenizer = _tokenizer(architecture)
    class_name, size = ARCHITECTURES[architecture]
    model_class = getattr(transformers, class_name)
    words: dict[str, Any] = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if architecture in ("dinov2", "llava"):
        photos = transformers.CLIPImageProcessorPil(**PHOTO_SIZE)
        photos.save_pretrained(folder)
    if architecture == "llava":
        options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        transformers.LlavaProcessor(photos, tokenizer, chat_template=PHOTO_TEMPLATE, **options).save_pretrained(folder)
        words = {
            # As in published image-text models.
            "text_config": transformers.LlamaConfig(is_decoder=False, **words, **ARCHITECTURES["llama"][1]),
            "vision_config": transformers.CLIPVisionConfig(**SIZE, image_size=28, patch_size=14),
        }
    config = model_class.config_class(**words, **size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model_class(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _tokenizer(architecture: str) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=800,
        special_tokens=["<pad>", "<s>", "</s>", "<turn>", *["<image>"] * (architecture == "llava")],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = (f"{item.title} {item.description} {item.verdict}" for item in catalogue(Random(0)))
    tokenizer.train_from_iterator(texts, trainer)
    closing = "" if architecture in ("llama", "gpt2", "llava") else " </s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"<s> $A{closing}", pair=f"<s> $A </s> $B{closing}", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE if architecture == "llama" else None,
    )
