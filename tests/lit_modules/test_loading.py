"""Nothing that a model's files ask for makes us fetch code. The tests run with the hub offline."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import UserError
from tests.lit_modules.families import CHATS, build
from tests.lit_modules.pretend_gpu import pretend_gpu
from tests.lit_modules.reference import assert_samples, load, run_on_pairs


def add_to_config(folder, **entries):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize(
    "entries",
    [
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"_attn_implementation": "flash_attention_2", "experts_implementation": "sonicmoe"},
    ],
)
def test_a_config_that_names_a_kernel_gets_the_stock_one(entries):
    base = build("Qwen3-MoE")
    model = load(base)
    add_to_config(base, **entries)
    assert_samples(run_on_pairs(model=base, method="zero-shot"), model, base, CHATS["forced thought"])


def test_mxfp4_experts_are_dequantised_on_a_gpu():
    base = build("gpt-oss", intermediate_size=32)
    model = load(base)
    weights = load_file(Path(base, "model.safetensors"))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs), dtype=torch.uint8)
        weights[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).unsqueeze(2)
        weights[f"{name}_scales"] = torch.full((experts, outputs, 1), 127 - 4, dtype=torch.uint8)
        model.get_parameter(name).data = torch.cat([magnitudes, -magnitudes])[codes.long()].mT.contiguous() / 2**4
    save_file(weights, Path(base, "model.safetensors"), {"format": "pt"})
    add_to_config(base, quantization_config={"quant_method": "mxfp4"})
    with pretend_gpu():
        run = run_on_pairs(model=base, method="zero-shot", device="cuda")
    assert_samples(run, model, base, CHATS["channel header"])


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [("eetq", {}, "code from the hub"), ("mxfp4", {"load_in_8bit": True}, "already quantised")],
)
def test_other_quantised_models_are_refused_by_name(method, settings, cause):
    base = build("Llama 2")
    add_to_config(base, quantization_config={"quant_method": method})
    with pytest.raises(UserError, match=cause):
        run_on_pairs(model=base, **settings)


def test_a_path_is_recorded_again_on_resuming_from_sizes_that_lack_it(planned):
    earlier = {"pack_tokens": 64, "rows": 3, "cache_mb": 9, "drafts": False}
    assert planned().system.sizes(earlier) == earlier | {"path": "tree", "path_reason": None}


def test_a_mamba_hybrid_trains_in_8_bits():
    run = run_on_pairs(model=build("Jamba"), load_in_8bit=True, epochs=2, learning_rate=0.01)
    first, second = (row["train/loss"] for row in run["card"]["history"])
    assert second < first
