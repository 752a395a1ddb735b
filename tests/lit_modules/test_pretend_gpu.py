"""The GPU's code paths on a pretend device. This finds mixed devices. It says nothing of kernels, memory or speed."""

import gc
import os
import socket
import weakref
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import LlamaForCausalLM, LlavaForConditionalGeneration

import benchmarks
from benchmarks import UserError
from benchmarks.layers import built_in
from benchmarks.runs.folder import Results
from tests.benchmarks.test_faults import start
from tests.lit_modules import reference
from tests.lit_modules.families import CHATS, FAMILIES, build
from tests.lit_modules.pretend_gpu import pretend_gpu

SMALL = {"train_size": 4, "validation_size": 1, "limit": 1, "floors": [], "text_tokens": 12, "max_new_tokens": 2}
ITEMS = {"candidates": 2, "history": 2, "seed_items": 2, "field_tokens": 2, "text_tokens": None}


@pytest.fixture
def gpu():
    with pretend_gpu() as machine:
        yield machine


def task_for(method):
    entry = built_in()["methods"][method]
    if entry["module"].endswith("Reranker") or method.endswith("vst"):
        return {"task": "rerank", **ITEMS, "summaries": {"max_new_tokens": 2}}
    if method == "sasrec":
        return {"task": "rerank", **ITEMS}
    if any(part in entry["module"] for part in ("bundlers", "hybrid", "per_candidate")):
        return {"task": "bundles", **ITEMS}
    return {"task": "descriptions" if method == "t5" else "esci"}


@pytest.mark.parametrize("method", [m for m in built_in()["methods"] if m not in ("floors", "predictions")])
def test_every_method_keeps_its_tensors_on_one_device(gpu, smoke, method):
    run = smoke(method=method, device="cuda", dtype="auto", **SMALL | task_for(method))
    assert run["device"] == "cuda"
    assert gpu.operations > 100 or method in ("linear", "boosted")  # These two work in NumPy.
    assert True not in gpu.cudnn_allowed


def test_the_pretend_device_refuses_what_a_gpu_refuses(gpu):
    on_gpu = torch.ones(2, device="cuda", requires_grad=True)
    assert (on_gpu[:1] * torch.tensor(2.0)).device == torch.device("cuda:0")
    assert torch.autograd.grad(on_gpu.cpu().sum(), on_gpu)[0].is_cuda
    for mixing in (lambda: on_gpu + torch.ones(2), lambda: torch.ones(2)[on_gpu.long()]):
        with pytest.raises(RuntimeError, match="two devices"):
            mixing()
    with pytest.raises(TypeError, match="Copy it to the CPU"):
        on_gpu.detach().numpy()
    with pytest.raises(RuntimeError, match="invalid device"):
        on_gpu.to("cuda:1")


@pytest.mark.parametrize("name", ["Llama 2", "Gemma 3"])
def test_a_local_model_loads_without_hub_kernels_and_gives_the_cpus_answers(name):
    base = build(name)
    with pretend_gpu() as gpu:
        run = reference.run_on_pairs(model=base, device="cuda", epochs=1, learning_rate=0.01)
    assert gpu.cudnn_allowed == {False}
    assert run["engine"]["pack_tokens"] == 8192
    model = reference.load(base, run["results"][0]["checkpoint"])
    reference.assert_samples(run, model, base, CHATS[FAMILIES[name].chat])


def losses(run):
    return [row["train/loss"] for row in run["card"]["history"]]


def test_the_paper_settings_resume_to_the_same_losses_and_samples(gpu, monkeypatch, tmp_path):
    # From 4,096 entries on, a weight's optimiser state is in 8 bits.
    base = build("Llama 2", intermediate_size=256, num_hidden_layers=1)
    settings = {"profile": "paper", "model": base, "device": "auto", "learning_rate": 0.01}
    whole = reference.run_on_pairs(**settings)
    assert (whole["device"], whole.settings.load_in_8bit, len(losses(whole))) == ("cuda", True, 3)

    (tmp_path / "again").mkdir()
    monkeypatch.chdir(tmp_path / "again")
    optimizers = []

    def interrupt_once(optimizer, *_):
        optimizers.append(type(optimizer).__name__)
        if len(optimizers) == 2:
            raise KeyboardInterrupt

    with register_optimizer_step_pre_hook(interrupt_once):
        with pytest.raises(KeyboardInterrupt):
            reference.run_on_pairs(**settings)
        resumed = reference.run_on_pairs(**settings)
    assert optimizers == ["PagedAdamW8bit"] * 4
    assert losses(resumed) == losses(whole)
    assert list(resumed.samples()) == list(whole.samples())


class Witness:
    pass


@pytest.mark.parametrize("settings", [{}, {"task": "bundles", "method": "per-candidate", "stages": ["text"], **ITEMS}])
def test_a_packs_graph_and_logits_are_gone_before_the_next_forward_pass(smoke, settings):
    earlier = []
    survivors = []

    def before(module, _):
        if isinstance(module, LlamaForCausalLM) and module.training:
            survivors.append(sum(watched() is not None for watched in earlier))

    def after(module, _, output):
        if isinstance(module, LlamaForCausalLM) and module.training:
            output.logits.grad_fn.metadata["witness"] = witness = Witness()
            watched = [weakref.ref(witness), weakref.ref(output.logits)]
            output.logits.register_hook(lambda _: earlier.extend(watched))  # Until then they are needed.

    with register_module_forward_pre_hook(before), register_module_forward_hook(after):
        smoke(load_in_8bit=True, engine={"pack_tokens": 1}, **SMALL | settings)
    assert len(survivors) > 2
    assert earlier
    assert not any(survivors)


def test_the_summariser_is_freed_before_the_ranker_loads(smoke, monkeypatch, tmp_path):
    monkeypatch.setenv("AISLEBENCH_CACHE", str(tmp_path / "cache"))
    models = weakref.WeakSet()
    alive = set()

    def count(module, _):
        if isinstance(module, LlavaForConditionalGeneration):
            models.add(module)
            alive.add(len(models))

    gc.disable()  # A collection that happens to come in time would hide the fault.
    try:
        with register_module_forward_pre_hook(count):
            run = smoke(method="vst", **SMALL | task_for("vst"))
    finally:
        gc.enable()
    assert run["rows"]["rerank"]["counts"]["summaries written"] > 0
    assert alive == {1}


PRETEND = "from tests.lit_modules.pretend_gpu import pretend_gpu; (held := pretend_gpu({gpus})).__enter__()"


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """A run in one process on the CPU. Then the test moves to a folder that has no checkpoint."""
    run = reference.run_on_pairs(model=build("Llama 2"), epochs=2, learning_rate=0.01)
    (tmp_path / "two").mkdir()
    monkeypatch.chdir(tmp_path / "two")
    return run


def assert_shared_by_two_gpus(run, alone):
    assert (run["device"], run["processes"]) == ("cuda", 2)
    assert losses(run) == pytest.approx(losses(alone), abs=1e-3)
    for ours, theirs in zip(run.samples(), alone.samples(), strict=True):
        assert ours["scores"] == pytest.approx(theirs["scores"], abs=5e-3)


def test_two_devices_give_what_one_gives(alone, monkeypatch):
    Path("sitecustomize.py").write_text(PRETEND.format(gpus=2))
    monkeypatch.syspath_prepend(Path.cwd())
    run = benchmarks.run(config=alone.folder / "config.yaml", device="auto", devices=2)
    assert_shared_by_two_gpus(run, alone)


def srun(tasks, rank, nodes=1, layout=None):
    """What `srun --ntasks N --gpus-per-task 1` sets."""
    return {
        "SLURM_NTASKS": str(tasks),
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_STEP_TASKS_PER_NODE": layout or str(tasks),
        "SLURM_NODELIST": "127.0.0.1",
        "SLURM_NODEID": "0",
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
        "SLURM_GPUS_PER_TASK": "1",
    }


def test_slurm_tasks_that_each_see_one_gpu(alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = {"MASTER_PORT": str(free.getsockname()[1])}
    words = ["run", "benchmark", "--config", alone.folder / "config.yaml", "--out", "run", "--devices", 2]
    tasks = [
        start(
            ".",
            [*words, "--set", "device=cuda"],
            f"os.environ.update({srun(2, rank) | port}); {PRETEND.format(gpus=1)}",
        )
        for rank in range(2)
    ]
    for task in tasks:
        task.join(120)
        task.kill()
    assert [task.exitcode for task in tasks] == [0, 0], Path("log").read_text()
    assert_shared_by_two_gpus(Results("run"), alone)


@pytest.mark.parametrize(
    ("step", "settings"),
    [
        (srun(3, 0), {"devices": 2}),
        (srun(2, 0), {}),
        (srun(2, 0, nodes=2, layout="1(x2)"), {"devices": 2}),
        (srun(4, 0, nodes=2, layout="3,1"), {"devices": 2, "num_nodes": 2}),
    ],
)
def test_a_wrong_number_of_slurm_tasks_is_named(smoke, monkeypatch, step, settings):
    monkeypatch.setattr(os, "environ", os.environ | step)
    with pytest.raises(UserError, match="--ntasks-per-node"):
        smoke(**settings)
