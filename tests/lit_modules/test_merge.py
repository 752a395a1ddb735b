"""Merges against the updates that PEFT itself computes."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils.merge_utils import ties
from transformers import AutoModelForCausalLM

import benchmarks
from benchmarks import UserError
from lit_modules.adapters.factors import Factors
from lit_modules.adapters.merge import factorised, stacked
from lit_modules.adapters.regression import Moments
from lit_modules.pretrained import locate


def base(name):
    return AutoModelForCausalLM.from_pretrained(locate(name).folder)


def adapter(folder, model="random:llama", **options):
    adapted = get_peft_model(
        base(model), LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options})
    )
    torch.manual_seed(sum(folder.encode()))
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.1)
    adapted.save_pretrained(folder)
    return folder


def updates(folder, model="random:llama"):
    before, after = (
        base(model).state_dict(),
        PeftModel.from_pretrained(base(model), folder).merge_and_unload().state_dict(),
    )
    return {name: after[name] - before[name] for name in before}


def assert_updates(folder, expected, parents, model="random:llama"):
    theirs = [updates(parent, model) for parent in parents]
    for name, update in updates(folder, model).items():
        torch.testing.assert_close(update, expected([own[name] for own in theirs]), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_mean_is_the_weighted_mean_of_products_for_any_ranks_scales_and_targets(seed):
    draw = random.Random(seed)
    parents = [
        adapter(
            f"adapter{number}",
            r=draw.randint(1, 6),
            lora_alpha=draw.randint(1, 32),
            use_rslora=draw.random() < 0.5,
            target_modules=["q_proj", *draw.sample(["v_proj", "up_proj", "down_proj"], draw.randint(0, 2))],
            rank_pattern={"up_proj": 7},
            alpha_pattern={"layers.1.self_attn.q_proj": 3},
        )
        for number in range(draw.randint(2, 4))
    ]
    weights = [draw.uniform(-1, 1) for _ in parents] if seed % 2 else None
    shares = weights or [1 / len(parents)] * len(parents)
    merged = benchmarks.merge(parents, weights=weights)
    assert_updates(merged, lambda own: sum(share * update for share, update in zip(shares, own, strict=True)), parents)


def test_a_merge_needs_no_base_model(cli):
    parents = [adapter(name, "random:gpt2") for name in "ab"]
    for parent in parents:
        path = Path(parent, "adapter_config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "gone/model"}))
    assert cli("merge", *parents, "--method", "mean", "--weights", "1,0.5", "--out", "merged")[0] == 0
    assert_updates("merged", lambda own: own[0] + own[1] / 2, parents, "random:gpt2")


def test_factor_mean_averages_a_and_b_apart():
    parents = [adapter(name) for name in "ab"]
    merged = updates(benchmarks.merge(parents, "factor-mean"))["model.layers.0.mlp.up_proj.weight"]
    layers = [PeftModel.from_pretrained(base("random:llama"), p).model.model.layers[0].mlp.up_proj for p in parents]
    a, b = (sum(getattr(layer, side)["default"].weight for layer in layers) / 2 for side in ("lora_A", "lora_B"))
    torch.testing.assert_close(merged, 2 * b @ a)


def test_svd_is_the_best_approximation_of_the_mean():
    def truncated(own):
        if own[0].ndim < 2:
            return own[0]
        u, s, vh = torch.linalg.svd(sum(own) / 2, full_matrices=False)
        return u[:, :3] * s[:3] @ vh[:3]

    parents = [adapter(name) for name in "ab"]
    merged = benchmarks.merge(parents, "svd", rank=3)
    assert json.loads((merged / "adapter_config.json").read_text())["r"] == 3
    assert_updates(merged, truncated, parents)


def test_a_large_update_is_factorised_nearly_as_well_as_exactly():
    torch.manual_seed(0)
    update = torch.randn(1100, 8) @ torch.randn(8, 1100) * (torch.rand(1100, 1100) < 0.5)
    b, a = factorised(update, 8)
    assert (update - b @ a).norm() < 1.001 * torch.linalg.svdvals(update)[8:].norm()


def test_ties_acts_on_the_products():
    parents = [adapter(name) for name in "abc"]
    merged = benchmarks.merge(parents, "ties", rank=64, density=0.25)
    assert_updates(merged, lambda own: ties(own, torch.ones(3), 0.25, "total"), parents)


def test_dare_drops_entries_of_the_products_and_rescales_the_rest():
    parents, name = [adapter(name) for name in "ab"], "model.layers.0.mlp.up_proj.weight"
    merged = updates(benchmarks.merge(parents, "dare", rank=64, density=0.25, weights=[1, 0]))[name]
    kept = merged.abs() > 1e-5
    assert kept.float().mean() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(merged[kept], 4 * updates("a")[name][kept], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("other", "options", "cause"),
    [
        ({"model": "random:gpt2"}, {}, "one base"),
        ({"use_dora": True}, {}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, {}, "also holds"),
        ({"init_lora_weights": "pissa"}, {}, "changes the base"),
        ({"r": 2}, {"method": "factor-mean"}, "equal ranks"),
        ({}, {"weights": [1]}, "one weight for each"),
        ({}, {"method": "tie"}, "Did you mean 'ties'"),
        ({}, {"out": "a"}, "already holds"),
        ({}, {"method": "tuned", "task": "esci"}, "--data"),
    ],
)
def test_what_cannot_be_merged_is_refused(other, options, cause):
    with pytest.raises(UserError, match=cause):
        benchmarks.merge([adapter("a"), adapter("b", **other)], **options)


def test_tuned_fits_its_weights_on_validation_examples(smoke, planned):
    useful = shutil.copytree(smoke(train_size=64, learning_rate=0.01)["results"][0]["checkpoint"], "useful")
    parents = [useful, adapter("noise")]
    settings = {
        "data": "demo",
        "profile": "smoke",
        "device": "cpu",
        "merging": {"examples": 48, "epochs": 3, "learning_rate": 0.1},
    }
    tuned = benchmarks.merge(parents, "tuned", **settings)

    def test_loss(folder):
        run = planned(adapter=folder)
        run.system.restore(folder)
        return sum(run.system.losses(list(run.data.tasks["esci"].test))).item()

    assert test_loss(tuned) < test_loss(benchmarks.merge(parents)) - 1
    card = json.loads((tuned / "card.json").read_text())
    mixing = card["mixing"]
    fitted_on = planned(validation_size=48).data.tasks["esci"].validation
    assert len(card["history"]) == 3 * len(fitted_on) // 8
    ours, theirs = updates(tuned), [updates(parent) for parent in parents]
    assert len({tuple(weights) for weights in mixing.values()}) == 14
    for layer, (first, second) in mixing.items():
        name = f"{layer}.weight"
        torch.testing.assert_close(ours[name], first * theirs[0][name] + second * theirs[1][name], atol=1e-5, rtol=1e-3)


def test_least_squares_equals_the_solver_and_serves_tasks_whose_inputs_differ():
    torch.manual_seed(0)
    parts = [Factors(torch.randn(5, 2), torch.randn(2, 8)) for _ in range(2)]
    inputs = [torch.randn(40, 4) @ torch.randn(4, 8) for _ in parts]
    wanted = torch.cat([rows @ (part.b @ part.a).T for rows, part in zip(inputs, parts, strict=True)])
    moments = Moments(parts)
    for owner, rows in enumerate(inputs):
        for half in rows.chunk(2):
            moments.add(half[None], [owner], 1)
    merged = stacked(moments.solved(1e-9), [1, 1])
    expected = torch.linalg.lstsq(torch.cat(inputs), wanted).solution.T
    assert (merged.b @ merged.a - expected).norm() < 0.02 * expected.norm()
    assert (torch.cat(inputs) @ (merged.b @ merged.a).T - wanted).norm() < 0.01 * wanted.norm()


def test_tuned_keeps_two_specialists_better_than_their_weighted_sum(smoke, planned):
    tasks = ("esci", "queryner")
    parents = [smoke(task, train_size=96, learning_rate=0.02, limit=1).checkpoint for task in tasks]
    settings = {"data": "demo", "profile": "smoke", "device": "cpu", "merging": {"examples": 24}}

    def loss(folder):
        run = planned(",".join(tasks), adapter=folder)
        run.system.restore(folder)
        return sum(sum(run.system.losses(list(run.data.tasks[task].test))).item() for task in tasks)

    assert loss(benchmarks.merge(parents, "tuned", **settings)) < loss(
        benchmarks.merge(parents, "tuned", weights=[0.5, 0.5], **settings)
    )


def test_learning_from_validation_touches_no_other_split(planned):
    from benchmarks.runs.assembly import load_data

    task = load_data(planned().settings, learn_from="validation").tasks["esci"]
    assert {example.id for example in task.train} <= set(task.pools["validation"]["id"])
