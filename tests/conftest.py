import os
from pathlib import Path

import pytest

# Set before the libraries are imported. The tests need no network, and run best on a thread per worker.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("OPENAI_API_KEY", None)

SHARED = Path(__file__).parents[2] / "shared" / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["AISLEBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def imports_are_no_garbage():
    """Each run collects garbage, which is quick once the libraries' objects are set aside."""
    import gc

    import peft  # noqa: F401

    import benchmarks.runs.study  # noqa: F401

    gc.freeze()


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shared():
    if not SHARED.exists():
        pytest.skip("the samples of real data are not beside this checkout")
    return SHARED


@pytest.fixture
def smoke():
    """`benchmarks.run` under the smoke profile, on the CPU."""
    import benchmarks

    return lambda task="esci", **settings: benchmarks.run(
        task=task, **{"profile": "smoke", "device": "cpu", **settings}
    )


@pytest.fixture
def planned():
    """A smoke run whose model is loaded but not yet trained."""
    from benchmarks.config import Request, resolve
    from benchmarks.runs.run import Run

    def plan(task="esci", **settings):
        run = Run(resolve(Request.of(task=task, **{"profile": "smoke", "device": "cpu", **settings})))
        run.system.load(run.base)
        return run

    return plan


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. Gives the status, standard output and standard error."""
    from benchmarks.cli import main

    def call(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def shop(tmp_path):
    """A copy of the demo shop to spoil."""
    import shutil

    from datamodules.demo import demo_shop

    return Path(shutil.copytree(demo_shop(), tmp_path / "shop"))


@pytest.fixture
def demo(tmp_path):
    """Gives a copy of the demo shop's `bundles` or `histories` to spoil."""
    import shutil

    from datamodules.demo import demo_shop

    return lambda part: Path(shutil.copytree(demo_shop(part), tmp_path / part))


@pytest.fixture
def loaded():
    """Gives a task with its examples, as a smoke run would load it."""
    from benchmarks.config import Request, resolve
    from benchmarks.runs.assembly import load_data

    modules = []  # They own the examples' files.

    def load(task, **settings):
        modules.append(load_data(resolve(Request.of(task=task, **{"profile": "smoke", **settings}))))
        return modules[-1].tasks[task]

    return load


@pytest.fixture
def serve():
    """Starts a local HTTP server for a handler class, and gives its address."""
    import threading
    from http.server import ThreadingHTTPServer

    servers = []

    def start(handler):
        quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), quiet))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


WITHOUT_US = """
import json, sys
sys.modules.update(dict.fromkeys(["benchmarks", "datamodules", "lit_modules", "lightning"]))
rows = json.load(sys.stdin)
{code}
print(json.dumps(predictions))
"""


@pytest.fixture
def exported_answers():
    """Runs the first lines of code in the card of the export `model`, in a process that cannot import our packages."""
    import json
    import re
    import subprocess
    import sys

    def answer(rows):
        code = re.search(r"```python\n(.*?)```", Path("model/README.md").read_text(), re.DOTALL)[1]
        program = WITHOUT_US.format(code=re.sub(r"predict\(.*\)", "predict(rows)", code))
        done = subprocess.run([sys.executable, "-c", program], input=json.dumps(rows), text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return answer
