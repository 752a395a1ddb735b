"""Whole runs, as users start them."""

import json
import os
import re
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import benchmarks
from benchmarks import UserError
from datamodules.sources.shopping_queries import EXAMPLES
from lit_modules.learner import Learner
from lit_modules.pretrained import locate
from lit_modules.system import System

ROOT = Path(__file__).parents[2]


def samples(run):
    return (run.folder / "samples.jsonl").read_text()


def program(*words, **environment):
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    return subprocess.run([sys.executable, "-m", "benchmarks", *words], capture_output=True, text=True, env=variables)


def test_the_program_is_quiet_and_leaves_the_documented_folder():
    done = program("run", "benchmark", "--task", "esci", "--profile", "smoke")
    assert done.returncode == 0
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == ["Epoch 1 of 1"]
    assert "validation loss" in done.stderr
    assert "esci/micro_f1" in done.stderr
    assert "esci on demo" in done.stdout
    assert sorted(path.name for path in Path().iterdir()) == ["checkpoints", "runs"]

    (folder,) = Path("runs").glob("esci-lora-*")
    assert sorted(path.name for path in folder.iterdir()) == ["config.yaml", "results.json", "samples.jsonl"]
    content = json.loads((folder / "results.json").read_text())
    assert content["format"] == 1
    assert [(r["system"], r["decoding"], r["floor"], r["n"], r["data"]) for r in content["results"]] == [
        ("lora", "free", False, 16, "demo"),
        ("lora", "constrained", False, 16, "demo"),
        ("majority", None, True, 16, "demo"),
        ("random", None, True, 16, "demo"),
        ("linear", None, True, 16, "demo"),
    ]
    result = content["results"][0]
    assert list(result["metrics"]) == ["micro_f1", "macro_f1", "valid_ratio"]
    assert list(result["cost"]) == [
        "fit_seconds",
        "predict_seconds",
        "prompt_tokens",
        "output_tokens",
        "peak_memory_mb",
    ]
    assert all(value > 0 for value in result["cost"].values())
    assert sorted(path.name for path in Path(result["checkpoint"]).iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "card.json",
    ]
    lines = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
    keys = {
        "task",
        "system",
        "decoding",
        "id",
        "group",
        "inputs",
        "prompt",
        "output",
        "prediction",
        "scores",
        "target",
        "valid",
    }
    assert len(lines) == 80
    assert all(keys <= line.keys() for line in lines)


def test_a_gated_model_is_named_as_such(serve):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_GET = do_HEAD

    words = ("run", "benchmark", "--task", "esci", "--model", "shop/gated")
    done = program(*words, HF_ENDPOINT=serve(Hub), HF_HUB_OFFLINE="0", HF_HOME="hub")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "is gated" in done.stderr
    assert "hf auth login" in done.stderr


def test_a_finished_run_is_shown_again_and_never_overwritten(smoke, shop):
    first = smoke(out="run", data=shop)
    files = {path: path.stat().st_mtime_ns for path in first.folder.iterdir()}
    assert smoke(out="run", data=shop) == first
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        smoke(out="run", data=shop, seed=1)
    pd.read_parquet(shop / EXAMPLES.name).assign(esci_label="E").to_parquet(shop / EXAMPLES.name)
    with pytest.raises(UserError, match=r"data_fingerprint\.esci was"):
        smoke(out="run", data=shop)
    assert {path: path.stat().st_mtime_ns for path in first.folder.iterdir()} == files


def test_someone_elses_files_are_left_alone(smoke):
    Path("config.yaml").write_text("limit: 4")
    with pytest.raises(UserError, match="would overwrite"):
        smoke(out=".")


@pytest.mark.parametrize("settings", [{"task": "esci,queryner", "keep_out": "amasum"}, {"method": "few-shot"}])
def test_its_config_repeats_a_run_from_another_folder(smoke, tmp_path, monkeypatch, settings):
    first = smoke(seed=3, limit=4, lora={"dropout": 0.1}, **settings)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    second = benchmarks.run(config=first.folder / "config.yaml")
    assert second.folder.name == first.folder.name
    assert samples(second) == samples(first)


def test_a_checkpoint_depends_on_training_and_on_nothing_else(smoke, shop):
    def checkpoint(**settings):
        return smoke(**settings)["results"][0]["checkpoint"]

    shutil.copytree(locate("random:llama").folder, "moved")
    first = checkpoint()
    assert checkpoint(limit=3, data=shop, model="moved", validation_size=2) == first
    others = [
        {"seed": 1},
        {"train_size": 8},
        {"lora": {"rank": 2}},
        {"prompt": {"instruction": "Judge."}},
        {"dtype": "bfloat16"},
    ]
    assert len({first, *(checkpoint(**settings) for settings in others)}) == 6


def interrupt(monkeypatch, owner, name, when):
    """Ctrl-C on one call of a hook. Gives the list of steps that it is called with from then on."""
    original, calls = getattr(owner, name), []

    def hook(self, step, *rest):
        calls.append(step.number)
        if len(calls) == when:
            raise KeyboardInterrupt
        return original(self, step, *rest)

    monkeypatch.setattr(owner, name, hook)
    return calls


@pytest.mark.parametrize(
    ("settings", "when"),
    [
        ({}, 2),
        ({}, 4),
        ({"load_in_8bit": True, "optimizer": "paged_adamw_8bit", "lora": {"rank": 64, "dropout": 0.1}}, 5),
        ({"method": "bert"}, 5),
    ],
)
def test_interrupted_training_goes_on_to_the_same_result(smoke, tmp_path, monkeypatch, settings, when):
    settings = {"train_size": 24, "epochs": 2, "limit": 4, "lora": {"dropout": 0.1}, **settings}
    whole = smoke(**settings)
    (tmp_path / "second").mkdir()
    monkeypatch.chdir(tmp_path / "second")
    monkeypatch.setattr("benchmarks.runs.fit.SAVE_SHARE", 1e9)
    steps = interrupt(monkeypatch, Learner, "training_step", when)
    with pytest.raises(KeyboardInterrupt):
        smoke(**settings)
    (state,) = Path("checkpoints").glob("*.resume")
    if "method" not in settings:
        assert all(name.startswith("adapter.") for name in torch.load(state)["weights"])

    resumed = smoke(**settings)
    assert steps == [*range(when), *range(when - 1, 6)]
    assert resumed["card"]["history"] == whole["card"]["history"]
    assert samples(resumed) == samples(whole)
    assert not state.exists()


def test_interrupted_prediction_keeps_its_chunks(smoke, monkeypatch):
    monkeypatch.setattr("datamodules.module.CHUNK_ROWS", 4)
    settings = {"task": "amasum", "floors": [], "lora": {"dropout": 0.1}}
    chunks = interrupt(monkeypatch, System, "predict_step", 3)
    with pytest.raises(KeyboardInterrupt):
        smoke(out="run", **settings)
    resumed = smoke(out="run", **settings)
    assert chunks == [0, 1, 2, 2, 3]
    shutil.rmtree("checkpoints")
    assert samples(resumed) == samples(smoke(**settings))


@pytest.mark.parametrize(
    ("task", "method"), [("esci", "lora"), ("esci", "bert"), ("queryner", "bert"), ("amasum", "t5")]
)
def test_a_checkpoint_brings_its_base_and_prompt(smoke, task, method):
    first = smoke(task, method=method, prompt={"instruction": "Mine."}, floors=[])
    again = benchmarks.run(adapter=first.checkpoint, limit=16, dtype="float32", device="cpu", floors=[])
    assert samples(again) == samples(first)


def test_an_adapter_refuses_what_conflicts_with_it(smoke):
    adapter = smoke()["results"][0]["checkpoint"]
    for settings, cause in [
        ({"model": "random:gpt2"}, "was trained on random:llama"),
        ({"prompt": {"instruction": "Other."}}, "another 'prompt.instruction'"),
        ({"method": "bert"}, "trained by 'lora'"),
        ({"epochs": 2}, "trains nothing"),
    ]:
        with pytest.raises(UserError, match=cause):
            smoke(adapter=adapter, **settings)


def test_a_plain_peft_folder_is_accepted_only_if_its_weights_fit(smoke):
    first = smoke(floors=[])
    plain = Path(shutil.copytree(first["results"][0]["checkpoint"], "plain"))
    (plain / "card.json").unlink()
    assert samples(smoke(adapter=plain, floors=[])) == samples(first)
    with pytest.raises(UserError, match="was trained on"):
        smoke(adapter=plain, model="random:gpt2")

    weights = {name: weight.clone() for name, weight in load_file(plain / "adapter_model.safetensors").items()}
    name = min(weights)
    for spoilt in (
        {key.replace("model.model", "model"): weight for key, weight in weights.items()},
        {key: weight for key, weight in weights.items() if key != name},
        weights | {name.replace("layers.0", "layers.9"): weights[name].clone()},
        weights | {name: weights[name][:2]},
    ):
        save_file(spoilt, plain / "adapter_model.safetensors")
        with pytest.raises(UserError, match="does not fit"):
            smoke(adapter=plain, limit=2)


def test_a_card_cannot_name_code(smoke):
    path = Path(smoke()["results"][0]["checkpoint"], "card.json")
    card = json.loads(path.read_text())
    card["prompts"]["esci"] |= {"source": "os:system", "extra_metrics": ["./theirs"], "module": "os:system"}
    path.write_text(json.dumps(card))
    settings = smoke(adapter=path.parent).settings
    assert "os:system" not in settings.model_dump_json()
    assert not settings.tasks["esci"].extra_metrics


def test_a_dry_run_writes_nothing(cli):
    status, output, _ = cli("run", "benchmark", "--task", "esci", "--profile", "smoke", "--dry-run")
    assert (status, "Would write runs/esci-lora-" in output, list(Path().iterdir())) == (0, True, [])
    assert re.search(r"Time: about \d+ seconds", output)


LOCAL_METRIC = """
import datasets
import evaluate

class Length(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        return evaluate.MetricInfo("", "", datasets.Features({"predictions": text, "references": text}))

    def _compute(self, predictions, references):
        return {"words": sum(len(text.split()) for text in predictions) / len(predictions)}
"""


def test_scoring_again_and_a_metric_from_evaluate(smoke):
    Path("length").mkdir()
    Path("length/length.py").write_text(LOCAL_METRIC)
    plain, run = smoke("amasum", method="floors"), smoke("amasum", method="floors", extra_metrics=["length"])
    words = run["results"][0]["metrics"]["words"]
    assert (
        words["value"]
        == sum(len(sample["prediction"].split()) for sample in run.samples() if sample["system"] == "lead") / 16
    )
    assert words["low"] < words["value"] < words["high"]
    assert benchmarks.score(plain.folder) == plain
    assert benchmarks.score(plain.folder, extra_metrics=["length"])["results"][0]["metrics"]["words"] == words
    with pytest.raises(UserError, match="Cannot load the metric"):
        smoke("amasum", extra_metrics=["./nothing"])
    assert not Path("checkpoints").exists()


def test_a_model_does_not_outlive_the_next_run(smoke):
    import gc

    def models():
        return sum(type(own).__name__ == "LlamaForCausalLM" for own in gc.get_objects())

    smoke(limit=1)
    before = models()
    for seed in (1, 2):
        smoke(limit=1, seed=seed)
    assert models() <= max(before, 1)
