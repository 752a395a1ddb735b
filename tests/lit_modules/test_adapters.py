"""Adapters that are more than plain linear layers, against PEFT unmerged."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import benchmarks
from benchmarks import UserError
from lit_modules.adapters.factors import read_adapter
from tests.lit_modules.families import CHATS, Chat, build, tokenizer_for
from tests.lit_modules.reference import assert_export, assert_samples, load, random_adapter, run_on_pairs, updates


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [3, 40], "use_dora": True},
    ],
)
def test_folding_leaves_a_tied_weight_alone(options):
    base = build("Qwen3")
    run = run_on_pairs(adapter=random_adapter(load(base), "adapter", **options))
    model = load(base, "adapter")
    assert_samples(run, model, base, CHATS["thinking switch"])
    assert_export(run, model)


def test_an_adapter_brings_its_vocabulary_and_template():
    base = build("Llama 3")
    tokenizer = tokenizer_for("plain turns")
    tokenizer.add_tokens(["Complement", "Irrelevant"])
    resized = load(base)
    resized.resize_token_embeddings(len(tokenizer))
    random_adapter(resized, "adapter", modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained("adapter")
    run = run_on_pairs(adapter="adapter")
    assert_samples(run, resized.eval(), "adapter", CHATS["plain turns"])
    benchmarks.export(run.folder, out="exported")
    assert_samples(run, load("exported"), "exported", CHATS["plain turns"])


def test_a_merge_keeps_its_parents_template_and_refuses_two():
    base = build("Llama 3")
    for name in "abcd":
        random_adapter(load(base), name)
    AutoTokenizer.from_pretrained(base).save_pretrained("c")
    for name in "ab":
        Path(name, "chat_template.jinja").write_text(CHATS["channel header"].template)
    merged = benchmarks.merge(["a", "b"])
    assert_samples(run_on_pairs(adapter=merged), load(base, merged), base, CHATS["channel header"])
    benchmarks.merge(["c", "d"])
    with pytest.raises(UserError, match="different tokenizers or chat templates"):
        benchmarks.merge(["a", "d"])


def add_tokens(base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained("adapter")


def write_template(text):
    return lambda base: Path("adapter/chat_template.jinja").write_text(text)


@pytest.mark.parametrize(
    ("options", "spoil", "cause"),
    [
        ({}, add_tokens, "embeds only"),
        ({"alora_invocation_tokens": [5]}, str, "alora_invocation_tokens"),
        ({}, write_template("{{ raise_exception('A system turn is needed') }}"), "A system turn is needed"),
        ({}, write_template("{{ messages[0].content }}"), "exactly once"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_anything_is_written(options, spoil, cause):
    base = build("Llama 3")
    random_adapter(load(base), "adapter", **options)
    spoil(base)
    with pytest.raises(UserError, match=cause):
        run_on_pairs(adapter="adapter", out="run")
    assert not Path("run").exists()


def test_a_checkpoint_is_asked_where_it_learnt_to_answer():
    base = build("Llama 3")
    tokenizer_for("channel header").save_pretrained(base)
    older = Path(shutil.copytree(run_on_pairs(model=base)["results"][0]["checkpoint"], "older"))
    (older / "answer_position.json").unlink()
    chat = CHATS["channel header"]
    before_header = Chat(chat.template, chat.prompt.removesuffix("<channel>final<message>"))
    assert_samples(run_on_pairs(adapter=older), load(base, older), base, before_header)


def test_safetensors_go_before_a_stale_bin_file():
    random_adapter(load(build("GPT-2")), "adapter")
    weights = load_file("adapter/adapter_model.safetensors")
    torch.save({key: -weight for key, weight in weights.items()}, "adapter/adapter_model.bin")
    torch.testing.assert_close(read_adapter(Path("adapter"))[1], weights)
    Path("adapter/adapter_model.safetensors").unlink()
    torch.testing.assert_close(read_adapter(Path("adapter"))[1], {key: -weight for key, weight in weights.items()})


def assert_weighted_sum(base, merged, parents, weights_of):
    parts = [updates(base, parent) for parent in parents]
    for name, update in updates(base, merged).items():
        expected = sum(weight * part[name] for weight, part in zip(weights_of(name), parts, strict=True))
        torch.testing.assert_close(update, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"method": "svd", "rank": 32}, {"method": "dare", "density": 1, "rank": 32}])
def test_adapters_of_fused_experts_merge_with_any_ranks_and_scales(options):
    base = build("gpt-oss")
    experts = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
    parents = [
        random_adapter(load(base), "attention", target_modules=["v_proj"]),
        random_adapter(load(base), "a", target_modules=[], rank_pattern={"down_proj": 2}, use_rslora=True, **experts),
        random_adapter(load(base), "b", target_modules=["q_proj"], r=4, **experts),
    ]
    merged = benchmarks.merge(parents, weights=[1, 0.5, -2], **options)
    assert_weighted_sum(base, merged, parents, lambda name: [1, 0.5, -2])


def test_a_mixture_of_experts_trains_with_dropout_and_takes_a_tuned_merge():
    base = build("Qwen3-MoE")
    runs = [run_on_pairs(model=base, learning_rate=0.01, lora={"dropout": rate}, epochs=2) for rate in (0, 0.5)]
    assert runs[0]["card"]["history"][1] != runs[1]["card"]["history"][1]
    parents = [run["results"][0]["checkpoint"] for run in runs]
    merged = benchmarks.merge(parents, "tuned", data="pairs.jsonl", profile="smoke", device="cpu")
    mixing = json.loads((merged / "card.json").read_text())["mixing"]
    assert mixing["model.layers.0.mlp.experts"] != [0.5, 0.5]

    def weights_of(name):
        layer = name.replace("gate_up_proj", "base_layer").removesuffix(".weight").removesuffix(".down_proj")
        return mixing.get(layer, [0, 0])

    assert_weighted_sum(base, merged, parents, weights_of)


def name_each_expert(folder):
    """Rewrites an adapter as PEFT saved it before transformers fused the experts."""
    torch.manual_seed(ord(folder))
    weights = {}
    for name, (outputs, inputs) in {"gate_proj": (16, 32), "up_proj": (16, 32), "down_proj": (32, 16)}.items():
        for layer, expert in torch.cartesian_prod(torch.arange(2), torch.arange(3)).tolist():
            key = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}"
            weights[f"{key}.lora_A.weight"] = torch.randn(3, inputs) / 10
            weights[f"{key}.lora_B.weight"] = torch.randn(outputs, 3) / 10
    save_file(weights, Path(folder, "adapter_model.safetensors"))
    config = Path(folder, "adapter_config.json")
    config.write_text(re.sub('"q_proj"', '"gate_proj", "up_proj", "down_proj"', config.read_text()))


def test_adapters_that_name_each_expert_merge_and_load():
    base = build("Qwen3-MoE")
    for name in "ab":
        name_each_expert(random_adapter(load(base), name, target_modules=["q_proj"]))
    merged = benchmarks.merge(["a", "b"])
    assert updates(base, "a")["model.layers.1.mlp.experts.down_proj"].any()
    assert_weighted_sum(base, merged, "ab", lambda name: [0.5, 0.5])
    assert_samples(run_on_pairs(adapter=merged), load(base, merged), base, CHATS["forced thought"])
