"""What makes the engine fast must not change its results."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from benchmarks.config import Request, resolve
from benchmarks.speed.breakdown import breakdown
from benchmarks.speed.ceiling import Operations
from benchmarks.speed.shape import LLAMA_2_7B, Race
from lit_modules.engine.attention import TreeLayout
from lit_modules.engine.decoder import FAMILIES
from lit_modules.engine.runner import Runner
from lit_modules.engine.sizes import activation_bytes, fitted
from lit_modules.engine.tree import Tree
from lit_modules.fused import can_pack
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
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepacked_weights_give_the_same_logits_also_when_tied(dtype, monkeypatch):
    monkeypatch.setattr("lit_modules.llm.linear.prepacks", can_pack)
    if not can_pack(torch.zeros(1, dtype=dtype)):
        pytest.skip("this CPU has no such kernels")
    model = LlamaForCausalLM(LlamaConfig(**SMALL, tie_word_embeddings=True)).to(dtype)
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


@pytest.mark.parametrize("fused", [False, True])
def test_operations_are_counted_as_torch_counts_them(fused, monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    runner = Runner(LlamaForCausalLM(LlamaConfig(**SMALL)).requires_grad_(False), EngineSettings())
    if fused:
        monkeypatch.setattr(
            "lit_modules.engine.projection.can_pack", lambda weight: False
        )  # torch counts no packed product.
        runner.fuse()
    ours = Operations(runner)
    with FlopCounterMode(display=False) as theirs:
        runner.logits(TreeLayout(Tree.of(IDS.tolist())), np.arange(3))
    counts = theirs.get_flop_counts()["Global"]
    assert ours.total == counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("layout", ["stock", "packed", "halves"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_fused_decoder_gives_plain_logits_with_one_copy_of_the_weights(family, layout, adapted, monkeypatch):
    if layout == "stock":
        monkeypatch.setattr("lit_modules.engine.projection.can_pack", lambda weight: False)
    elif not can_pack(torch.zeros(1)):
        pytest.skip("this CPU has no such kernels")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL, num_key_value_heads=2)).eval()
    for weight in model.parameters():  # Norms start at 1 and biases at 0, which would hide a missing one.
        weight.add_(torch.randn_like(weight) * 0.1)
    if layout == "halves":
        model.bfloat16().float()
    if adapted:
        bitsandbytes()
        targets = ["q_proj", "v_proj", "down_proj"]
        get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False))
    expected = model(IDS).logits[:, -4:].flatten(0, 1)
    runner = Runner(model, EngineSettings())
    runner.fuse()
    ((_, logits),) = runner.last_logits(IDS.tolist(), [4, 4])
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=1e-4)
    stock = model.model.layers[0].self_attn.q_proj.weight
    fused = runner.decoder.layers[0].query_key_value
    assert stock.data_ptr() == fused.weight.data_ptr() if layout == "stock" else not stock.numel()
    assert (fused._halves is not None) == (layout == "halves")


def test_a_model_whose_blocks_differ_keeps_them():
    model = LlamaForCausalLM(LlamaConfig(**SMALL, initializer_range=0.2)).eval()
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    expected = model(IDS).logits[:, -1]
    runner = Runner(model, EngineSettings())
    runner.fuse()
    assert runner.decoder is None
    torch.testing.assert_close(next(runner.last_logits(IDS.tolist(), [1, 1]))[1], expected, atol=1e-4, rtol=1e-4)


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
