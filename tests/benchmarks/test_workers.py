"""A study's cells give the same samples wherever they run, and a killed one does not end the study."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import benchmarks

ROOT = Path(__file__).parents[2]
MORTAL = '''
import os, signal
from pathlib import Path
from lit_modules.llm.module import LanguageModel

class Mortal(LanguageModel):
    """Kills the process that the file `victim` names, once."""

    def training_step(self, step, index):
        if self.settings.seed == 1 and step.number == 1 and Path("victim").exists():
            victim = os.getppid() if Path("victim").read_text() == "parent" else os.getpid()
            Path("victim").unlink()
            os.kill(victim, signal.SIGKILL)
            signal.pause()
        return super().training_step(step, index)
'''
STUDY = {
    "profile": "smoke",
    "limit": 4,
    "validation_size": 0,
    "floors": ["majority"],
    "methods": {"mortal": {"module": "mortal:Mortal"}},
    "studies": {"mine": {"grids": [{"task": "esci", "method": "mortal"}]}},
}
# Ray's API server asks the cloud's metadata service where it runs, even with usage statistics off.
CLUSTER = """
import sys
from ray._private.node import Node
from ray.cluster_utils import Cluster

Node.start_api_server = lambda *_, **__: None
node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False, "no_monitor": True})
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def samples(folder):
    cells = json.loads(Path(folder, "study.json").read_text())["cells"]
    return [Path(folder, cell["run"], "samples.jsonl").read_text() for cell in cells]


@pytest.fixture
def serial():
    Path("mortal.py").write_text(MORTAL)
    Path("mine.yaml").write_text(yaml.safe_dump(STUDY))
    benchmarks.study("mine", config="mine.yaml", seeds=2, out="serial")
    Path("checkpoints").rename("serial-checkpoints")
    return samples("serial")


@pytest.fixture
def cluster():
    pytest.importorskip("ray")
    variables = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    variables["RAY_worker_niceness"] = "0"  # Else its workers would wait for the other tests.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=variables, text=True, **pipes) as owner:
        yield next(line.strip() for line in owner.stdout if line.startswith("127.0.0.1:"))


def test_cells_side_by_side_survive_a_kill_and_give_the_serial_samples(serial):
    Path("victim").write_text("itself")
    with pytest.raises(benchmarks.UserError, match=r"1 cells failed(.|\n)*status -9"):
        benchmarks.study("mine", config="mine.yaml", seeds=2, out="parallel", parallel=2)
    assert [bool(cell["error"]) for cell in json.loads(Path("parallel/study.json").read_text())["cells"]] == [0, 1]
    benchmarks.study("mine", config="mine.yaml", seeds=2, out="parallel")
    assert samples("parallel") == serial
    assert serial[0] != serial[1]


def test_two_ray_nodes_run_again_the_cell_of_a_killed_worker(serial, cluster):
    Path("victim").write_text("parent")
    words = ["run", "study", "mine", "--config", "mine.yaml", "--seeds", "2", "--out", "ray", "--cluster", cluster]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *words],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert not Path("victim").exists()
    assert samples("ray") == serial


def test_a_cluster_is_joined_and_never_started():
    pytest.importorskip("ray")
    with pytest.raises(benchmarks.UserError, match="HOST:PORT"):
        benchmarks.study("baselines", task="esci", profile="smoke", cluster="local")
