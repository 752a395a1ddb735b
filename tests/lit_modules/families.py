"""Model families as tiny random models of their real classes, each with a chat template of its real shape."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

LABELS = ("Exact", "Substitute", "Complement", "Irrelevant")
INSTRUCTION = "Judge the product."
END = 2
SPECIAL = ["<unk>", "<s>", "</s>", "<turn>", "<channel>", "<message>", "<pause>"]


@dataclass(frozen=True)
class Chat:
    template: str | None
    prompt: str
    """Written out by hand: all that precedes the answer, with the user's text as {}."""
    space: str = ""
    """What the answer begins with."""


def turns(before_answer="", generation_prompt="", head=""):
    return (
        head + "{% for turn in messages %}<turn>{{ turn.role }}\n"
        "{% if turn.role == 'assistant' and loop.last %}" + before_answer + "{% endif %}"
        "{{ turn.content | trim }}</s>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n" + generation_prompt + "{% endif %}"
    )


ASKED = "<turn>user\n{}</s>\n<turn>assistant\n"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
SWITCH = "{% if enable_thinking is false %}" + EMPTY_THOUGHT + "{% endif %}"
CHATS = {
    "none": Chat(None, "<s>{}\nLabel:", " "),
    "plain turns": Chat(turns(), ASKED),
    "instruction brackets": Chat(
        "{{ bos_token }}{% for turn in messages %}{% if turn.role == 'user' %}[INST] {{ turn.content }} [/INST]"
        "{% else %} {{ turn.content }}</s>{% endif %}{% endfor %}",
        "<s>[INST] {} [/INST]",
        " ",
    ),
    "no system role": Chat(
        turns(head="<s>{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"),
        "<s>" + ASKED,
    ),
    "date variable": Chat(
        turns(
            head="{% if date_string is undefined %}{% set date_string = strftime_now('%d %b %Y') %}{% endif %}"
            "<s>Today: {{ date_string }}\n"
        ),
        "<s>Today: 01 Jan 2025\n" + ASKED,
    ),
    "date function": Chat(
        turns(EMPTY_THOUGHT, SWITCH, "{% set layout = '%A %-d %B %Y' %}Today: {{ strftime_now(layout) }}\n"),
        "Today: Wednesday 1 January 2025\n" + ASKED + EMPTY_THOUGHT,
    ),
    "thinking switch": Chat(turns(EMPTY_THOUGHT, SWITCH), ASKED + EMPTY_THOUGHT),
    "empty thought": Chat(turns("", SWITCH), ASKED + EMPTY_THOUGHT),
    "forced thought": Chat(turns(EMPTY_THOUGHT, "<think>\n"), ASKED + EMPTY_THOUGHT),
    "dropped thought": Chat(turns("", "<think>\n"), ASKED),
    "channel header": Chat(
        "{{ strftime_now('%Y-%m-%d') }}{% for turn in messages %}<turn>{{ turn.role }}"
        "{% if turn.role == 'assistant' %}<channel>final{% endif %}<message>{{ turn.content }}"
        "{{ '</s>' if turn.role == 'assistant' and loop.last else '<pause>' }}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant{% endif %}",
        "2025-01-01<turn>user<message>{}<pause><turn>assistant<channel>final<message>",
    ),
}


@dataclass(frozen=True)
class Family:
    model_type: str
    chat: str
    path: str
    config: dict = field(default_factory=dict)
    sentencepiece: bool = False
    unadapted: tuple[str, ...] = ()
    """Linear layers that PEFT cannot adapt."""


SIZE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": END,
}
TIED = {"tie_word_embeddings": True}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
ROPE_SWITCH = 32
"""Between the lengths of the shortest and the longest prompt."""
LONG_ROPE = {
    "original_max_position_embeddings": ROPE_SWITCH,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [2.0, 5.0, 9.0, 30.0],
        "original_max_position_embeddings": ROPE_SWITCH,
    },
}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 16}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 3, "mamba_d_state": 4}
LLAMA_4 = {"num_local_experts": 3, "intermediate_size_mlp": 32, "attention_chunk_size": 16}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
FAMILIES = {
    "Llama 2": Family("llama", "none", "tree", {"num_key_value_heads": 4}, sentencepiece=True),
    "Llama 3": Family("llama", "date variable", "tree", {**TIED, "rope_parameters": LLAMA_3_ROPE}),
    "Mistral": Family("mistral", "instruction brackets", "tree", sentencepiece=True),
    "Qwen2": Family("qwen2", "dropped thought", "tree"),
    "Qwen3": Family("qwen3", "thinking switch", "tree", TIED),
    "Qwen3-MoE": Family(
        "qwen3_moe", "forced thought", "tree", {**EXPERTS, "num_experts": 3, "moe_intermediate_size": 16}
    ),
    "Gemma 2": Family("gemma2", "no system role", "plain", WINDOWS),
    "Gemma 3": Family("gemma3_text", "no system role", "mixed", WINDOWS),
    "Phi-3": Family("phi3", "plain turns", "mixed", LONG_ROPE),
    "SmolLM3": Family("smollm3", "date function", "tree", {"no_rope_layers": [1, 0]}),
    "gpt-oss": Family("gpt_oss", "channel header", "plain", {**EXPERTS, **WINDOWS, "num_local_experts": 3}),
    "Falcon-H1": Family("falcon_h1", "empty thought", "plain", MAMBA, unadapted=("out_proj",)),
    "Jamba": Family("jamba", "plain turns", "plain", JAMBA),
    "Llama 4": Family("llama4_text", "plain turns", "plain", LLAMA_4, unadapted=("router",)),
    "GPT-2": Family("gpt2", "none", "tree", NO_DROPOUT),
}


@cache
def _vocabulary(sentencepiece):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n"]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    texts = [INSTRUCTION, "Query: red kettle", "Product: big", "Label: Exact", "user", "assistant", *LABELS[:2]]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def tokenizer_for(chat, sentencepiece=False):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary(sentencepiece)),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHATS[chat].template,
    )


def build(name, folder="base", **changes):
    family = FAMILIES[name]
    tokenizer = tokenizer_for(family.chat, family.sentencepiece)
    options = SIZE | {"vocab_size": len(tokenizer)} | family.config | changes
    config = transformers.AutoConfig.for_model(family.model_type, **options)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder).resolve())
