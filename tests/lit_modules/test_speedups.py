"""What makes the engine fast must not change its results."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.config import Request, resolve
from benchmarks.speed.breakdown import breakdown
from benchmarks.speed.ceiling import Operations
from benchmarks.speed.shape import LLAMA_2_7B, Race
from lit_modules.engine.sizes import activation_bytes, fitted
from lit_modules.llm.linear import fuse_adapter, prepack
from lit_modules.quantization import bitsandbytes
from lit_modules.settings import EngineSettings

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 99,
}
IDS = torch.arange(3, 23).view(2, 10)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_fused_lora_gives_pefts_loss_and_gradients(dropout):
    bitsandbytes()
    config = LoraConfig(r=4, lora_alpha=12, lora_dropout=dropout, target_modules="all-linear", init_lora_weights=False)
    theirs = get_peft_model(LlamaForCausalLM(LlamaConfig(**SMALL, attention_bias=True)), config).train()
    fuse_adapter(ours := copy.deepcopy(theirs))
    results = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        loss = model(IDS, labels=IDS).loss
        results.append([loss, *torch.autograd.grad(loss, [own for own in model.parameters() if own.requires_grad])])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_prepacked_weights_give_the_same_logits_also_when_tied():
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU has no bfloat16 kernels")
    model = LlamaForCausalLM(LlamaConfig(**SMALL, tie_word_embeddings=True)).bfloat16()
    before = model(IDS).logits
    prepack(model)
    prepack(model)
    assert not model.lm_head.weight.numel()
    torch.testing.assert_close(model(IDS).logits, before, atol=0.01, rtol=0.02)


def test_sizes_follow_free_memory_unless_they_were_set():
    each = activation_bytes(LlamaConfig(num_hidden_layers=32, **LLAMA_2_7B), 2)
    large, small = (fitted(EngineSettings(), gigabytes * 2**30, each, 2048) for gigabytes in (65, 9))
    assert (large[0].pack_tokens, large[0].cache_mb, large[1]) == (2048, 16384, False)
    assert (small[0].pack_tokens, small[0].cache_mb, small[1]) == (256, 2048, True)
    assert fitted(EngineSettings(pack_tokens=100), 2**36, each, 1)[0].pack_tokens == 100


def test_operations_are_counted_as_torch_counts_them():
    from torch.utils.flop_counter import FlopCounterMode

    model = LlamaForCausalLM(LlamaConfig(**SMALL)).requires_grad_(False)
    ours = Operations(model)
    with FlopCounterMode(display=False) as theirs:
        model(input_ids=IDS, logits_to_keep=torch.arange(3))
    assert ours.total == theirs.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_the_race_without_a_download_agrees_with_plain_transformers():
    config = LlamaConfig(**SMALL, initializer_range=0.2)
    rows = list(Race(config, torch.device("cpu"), torch.float32, rows=8, batch_size=4).rows(repeats=1))
    assert [row[-1] for row in rows] == ["100%"] * 3


@pytest.mark.parametrize(("method", "second"), [("zero-shot", "writing"), ("lora", "backward")])
def test_the_breakdown_counts_each_pass_of_the_job_once(method, second):
    settings = {"task": "amasum", "profile": "smoke", "device": "cpu", "floors": [], "validation_size": 0, "limit": 2}
    original = torch.nn.Linear.__call__
    rows = breakdown(resolve(Request.of(method=method, engine={"drafts": False, "pack_tokens": 9999}, **settings)))
    # Two steps of one pack; or the shared prefix, one pack, and seven more tokens.
    assert [row[:2] for row in rows[:2]] == [["reading prompts", "2"], [second, "2" if method == "lora" else "7"]]
    shares = [int(cell[:-1]) for row in rows for cell in row[3:] if cell]
    assert min(shares) >= 0
    assert sum(shares) == pytest.approx(100, abs=4)
    assert torch.nn.Linear.__call__ is original
