"""Two real processes against one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import UserError
from benchmarks.runs.folder import Results

ROOT = Path(__file__).parents[2]


def assert_same(one, two):
    assert (one["processes"], two["processes"]) == (1, 2)
    for ours, theirs in zip(one["card"]["history"], two["card"]["history"], strict=True):
        assert theirs == pytest.approx(ours, abs=2e-4)
    for ours, theirs in zip(one.samples(), two.samples(), strict=True):
        assert (theirs.pop("scores") or {}) == pytest.approx(ours.pop("scores") or {}, abs=2e-3)
        assert theirs == ours


@pytest.fixture
def alone(smoke, tmp_path, monkeypatch):
    """Runs in one process, and then moves to a folder that has no checkpoint."""

    def run(**settings):
        results = smoke(**settings)
        (tmp_path / "two").mkdir()
        monkeypatch.chdir(tmp_path / "two")
        return results

    return run


@pytest.mark.parametrize(
    "settings",
    [
        # The last step has one example, which leaves a process with none.
        {"task": "esci,queryner", "train_size": 8, "batch_size": 5, "tasks": {"esci": {"limit": 7}}, "limit": 3},
        {
            "task": "bundles",
            "method": "per-candidate",
            "strategy": "fsdp",
            "train_size": 9,
            "limit": 7,
            "candidates": 3,
        },
    ],
)
def test_two_processes_give_what_one_gives(smoke, alone, settings):
    assert_same(alone(**settings), smoke(devices=2, **settings))


def start(*words, launcher=(), **variables):
    command = [
        sys.executable,
        *launcher,
        "-m",
        "benchmarks",
        "run",
        "benchmark",
        "--profile",
        "smoke",
        "--out",
        "run",
        *words,
    ]
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_two_launches_as_two_nodes_share_the_chunks(alone):
    rows = [
        {"query": f"q{n // 2}", "title": f"t{n}", "label": "ESCI"[n % 3], "split": "train" if n < 40 else "test"}
        for n in range(1400)
    ]
    (data := Path("pairs.jsonl").resolve()).write_text("\n".join(map(json.dumps, rows)))
    one = alone(method="bert", data=data, limit="all", model=without_dropout())
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    words = ("--config", one.folder / "config.yaml", "--limit", "all", "--num-nodes", "2")
    nodes = [start(*words, NODE_RANK=str(rank), **place) for rank in (1, 0)]
    second, first = (node.communicate(timeout=300) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], (first, second)
    assert ("micro_f1" in first[0], second) == (True, ("", ""))
    assert_same(one, Results("run"))


def without_dropout():
    from transformers import AutoModel, AutoTokenizer

    from lit_modules.pretrained import locate

    folder = locate("random:bert").folder
    AutoModel.from_pretrained(folder, hidden_dropout_prob=0, attention_probs_dropout_prob=0).save_pretrained("bert")
    AutoTokenizer.from_pretrained(folder).save_pretrained("bert")
    return Path("bert").resolve()


def test_torchrun_with_8_bit_weights():
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    )
    job = start(
        "--task",
        "esci",
        "--devices",
        "2",
        "--set",
        "load_in_8bit=true",
        "--set",
        "device=cpu",
        "--limit",
        "7",
        launcher=launcher,
    )
    output, error = job.communicate(timeout=300)
    assert (job.returncode, output.count("Run: ")) == (0, 1), error
    assert [result["n"] for result in Results("run")["results"]] == [7] * 5


def test_a_childs_mistake_is_told_once_and_conflicts_are_refused(smoke, capfd):
    with pytest.raises(UserError, match="Lower learning_rate"):
        smoke(devices=2, learning_rate=1e30, train_size=32)
    assert capfd.readouterr().err == ""
    with pytest.raises(UserError, match="unquantised"):
        smoke(strategy="fsdp", load_in_8bit=True)
    with pytest.raises(UserError, match="NODE_RANK"):
        smoke(num_nodes=2)
