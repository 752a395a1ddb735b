"""Each fault ends in the right result or a clear error."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pandas as pd
import pytest
from safetensors.torch import load_file, save_file

from benchmarks import UserError
from benchmarks.failures import explained
from datamodules.demo import demo_shop
from datamodules.sources.shopping_queries import EXAMPLES

KILLS = int(os.environ.get("AISLEBENCH_KILLS", "1"))
PRELOADED = [
    "benchmarks.commands",
    "benchmarks.runs.study",
    "benchmarks.report.page",
    "transformers.models.llama.modeling_llama",
    "peft",
    "datasets",
    "pooch",
    "seqeval.metrics",
]


def start(folder, words, prelude=""):
    """The real command in a real process, forked from one that has already paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    Path(folder).mkdir(exist_ok=True)
    script = (
        f"import os, sys; os.environ.update({dict(os.environ)!r}); os.chdir({str(Path(folder).resolve())!r})\n"
        f"os.dup2(os.open('log', os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2); os.dup2(2, 1); {prelude}\n"
        f"from benchmarks.cli import main; sys.exit(main({[str(word) for word in words]!r}))"
    )
    (process := context.Process(target=exec, args=(script, {}))).start()
    return process


def finish(*arguments, **options):
    (process := start(*arguments, **options)).join(300)
    return process.exitcode


def samples(folder):
    return {path.parent.name: path.read_text() for path in Path(folder).rglob("samples.jsonl")}


@pytest.fixture
def slow_mirror(serve, monkeypatch):
    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            content = (demo_shop() / self.path[1:]).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            for start in range(0, len(content), step := len(content) // 5):
                time.sleep(0.02)
                with suppress(OSError):
                    self.wfile.write(content[start : start + step])

    monkeypatch.setenv("AISLEBENCH_MIRROR", serve(Mirror))


RUN = "run benchmark --profile smoke --set device=cpu --set validation_size=0 --task"
# The command, a file whose appearance opens the phase, one that closes it, and the files that hold finished work.
PHASES = {
    "download": (
        f"{RUN} queryner --method floors --data official",
        "own/data/*.lock",
        "own/data/*/test-*",
        "own/data/*/*.parquet",
    ),
    "training": (
        f"{RUN} esci --train-size 40 --epochs 2 --limit 2 --set lora.dropout=0.1",
        "runs/*/config.yaml",
        "checkpoints/*/card.json",
        "checkpoints/*/*.safetensors",
    ),
    "prediction": (
        f"{RUN} esci --method zero-shot --limit 40",
        "runs/*/config.yaml",
        "runs/*/results.json",
        "runs/*/results.json",
    ),
    "study": (
        "run study merge-pairs --profile smoke --task esci,queryner --limit 1 --train-size 2 --set validation_size=0",
        "runs",
        "runs/*/report.html",
        "runs/*/*/results.json",
    ),
}
SMALL_STEPS = "import datamodules.module as m, benchmarks.runs.fit as f; m.CHUNK_ROWS = 8; f.SAVE_SHARE = 1"


@pytest.mark.parametrize("phase", PHASES)
def test_killed_at_random_moments_the_same_command_gives_the_same_result(phase, slow_mirror):
    command, opening, closing, finished = PHASES[phase]
    prelude = SMALL_STEPS + "; os.environ['AISLEBENCH_CACHE'] = 'own'" * (phase == "download")

    def wait_for(folder, pattern, process):
        while not any(Path(folder).glob(pattern)) and process.is_alive():
            time.sleep(0.002)
        return time.monotonic()

    process = start("whole", command.split(), prelude)
    length = -wait_for("whole", opening, process) + wait_for("whole", closing, process)
    process.join()
    assert process.exitcode == 0, Path("whole/log").read_text()
    chance, killed = random.Random(0), 0
    for folder in map(str, range(KILLS + 6)):
        if killed == KILLS:
            break
        process = start(folder, command.split(), prelude)
        wait_for(folder, opening, process)
        time.sleep(chance.uniform(0, length))
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:  # The first run was slower, since it filled the cache.
            length /= 2
            continue
        killed += 1
        done = {path: path.stat().st_mtime_ns for path in Path(folder).glob(finished) if "/." not in str(path)}
        could_resume = any(Path(folder).glob("checkpoints/[!.]*.resume")) and not done
        assert finish(folder, command.split(), prelude) == 0, Path(folder, "log").read_text()
        assert samples(folder) == samples("whole")
        assert {path: path.stat().st_mtime_ns for path in done} == done
        assert not (could_resume and phase == "training") or "Going on from step" in Path(folder, "log").read_text()
    assert killed == KILLS


@pytest.mark.parametrize("most_bytes", [1_000, 30_000, 200_000])
def test_a_full_disk_is_named_and_the_run_goes_on_later(smoke, most_bytes):
    """A limit on the size of files makes writes fail as a full disk does."""
    whole = smoke(limit=100)
    words = ["run", "benchmark", "--config", whole.folder / "config.yaml"]
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, ({most_bytes},) * 2)"
    assert finish("full", words, limit) == 2
    assert "A file cannot be written" in Path("full/log").read_text()
    assert "Traceback" not in Path("full/log").read_text()
    assert finish("full", words) == 0
    assert samples("full") == samples("runs")


def test_two_runs_share_a_new_cache_and_train_their_checkpoint_once():
    prelude = "os.environ['AISLEBENCH_CACHE'] = 'own'"
    processes = [start(".", [*RUN.split(), "esci", "--out", name], prelude) for name in "ab"]
    assert [process.join() or process.exitcode for process in processes] == [0, 0]
    assert Path("log").read_text().count("Epoch 1 of 1") == 1
    assert samples("a")["a"] == samples("b")["b"]


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_every_file_of_the_cache_may_be_damaged(smoke, slow_mirror, monkeypatch):
    monkeypatch.setenv("AISLEBENCH_CACHE", str(Path("own").resolve()))
    jobs = [
        {"task": "queryner", "data": "official"},
        {"task": "esci"},
        {"task": "rerank", "method": "per-candidate-vst", "candidates": 2},
    ]
    outcomes = []
    for _ in range(2):
        for job in jobs:
            smoke(limit=2, train_size=2, validation_size=0, **job)
        outcomes.append(samples("runs"))
        shutil.rmtree("runs"), shutil.rmtree("checkpoints")
        for path in Path("own").rglob("*"):
            if path.is_file() and path.stat().st_size:
                flip(path)
    assert outcomes[0] == outcomes[1]


def test_damaged_weights_are_never_scored(smoke):
    weights = Path(smoke()["results"][0]["checkpoint"], "adapter_model.safetensors")
    tensors = {name: weight * float("nan") for name, weight in load_file(weights).items()}
    flip(weights)
    with pytest.raises(UserError, match="are damaged or were changed"):
        smoke(limit=3)
    save_file(tensors, weights)
    with pytest.raises(UserError, match="not finite"):
        smoke(adapter=weights.parent)


def test_a_loss_that_turns_nan_leaves_no_checkpoint(smoke):
    with pytest.raises(UserError, match="Lower learning_rate"):
        smoke(learning_rate=1e30, train_size=32)
    assert not [*Path().glob("checkpoints/*/card.json"), *Path().glob("runs/*")]


def test_an_edit_to_rows_that_only_the_floors_count_is_noticed(smoke, shop):
    smoke(method="zero-shot", data=shop)
    rows = pd.read_parquet(shop / EXAMPLES.name)
    rows.assign(esci_label=rows["esci_label"].where(rows["split"] == "test", "I")).to_parquet(shop / EXAMPLES.name)
    with pytest.raises(UserError, match=r"floor_fingerprint\.esci was"):
        smoke(method="zero-shot", data=shop)


def test_running_out_of_memory_names_what_to_lower():
    import torch

    with pytest.raises(UserError, match=r"Lower engine\.pack_tokens"), explained():
        torch.empty(2**50)
