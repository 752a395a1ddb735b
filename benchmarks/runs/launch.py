"""A run on several devices: a child process for each, watched by the process that the user started.

Lightning's launcher would run the user's whole script again in each child. torch's elastic_launch takes over the
caller's signal handlers, and leaves its children running when the caller is killed.
"""

import os
import pickle
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.failures import MEMORY_CURE
from benchmarks.runs.watchers import Watchers
from benchmarks.settings import RunSettings
from datamodules.errors import UserError


def _meeting_point(settings: RunSettings) -> dict[str, str]:
    if settings.num_nodes == 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "NODE_RANK": "0"}
    given = {name: os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")}
    if not all(given.values()) or given["NODE_RANK"] not in map(str, range(settings.num_nodes)):
        raise UserError(
            "With --num-nodes, set MASTER_ADDR, "
            f"MASTER_PORT and NODE_RANK (0 to {settings.num_nodes - 1}) on each node."
        )
    return given


def launch(settings: RunSettings, folder: Path, watchers: Watchers) -> None:
    import torch

    if watchers.callbacks or watchers.loggers:
        raise UserError("Callbacks and a logger stay in this process. Use one device, or start with torchrun.")
    if settings.device != "cpu" and 0 < torch.cuda.device_count() < settings.devices:
        raise UserError(f"PyTorch sees {torch.cuda.device_count()} GPUs. Lower --devices.")
    shared = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // settings.devices)),
        **os.environ,
        **_meeting_point(settings),
        "WORLD_SIZE": str(settings.devices * settings.num_nodes),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    with TemporaryDirectory(prefix="aislebench-") as scratch, ExitStack() as stack:
        Path(scratch, "arguments").write_bytes(pickle.dumps((settings, folder, watchers)))
        command = [sys.executable, "-P", "-m", "benchmarks.runs.rank", scratch]
        children = []
        for rank in range(settings.devices):
            child = subprocess.Popen(command, env=shared | {"LOCAL_RANK": str(rank)}, stdin=subprocess.PIPE)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        while None in (statuses := [child.poll() for child in children]) and not any(statuses):
            time.sleep(0.05)
        if any(statuses):
            raise _failure(Path(scratch), statuses)


def _failure(scratch: Path, statuses: list[int | None]) -> Exception:
    """Once one process has failed, the others fail for want of it. So the most telling cause is chosen."""
    if mistake := next(scratch.glob("*.mistake"), None):
        return UserError(mistake.read_text(encoding="utf-8"))
    if -9 in statuses:
        return UserError(f"A process was killed, perhaps for lack of memory. {MEMORY_CURE}")
    crashes = sorted(scratch.glob("*.crash"), key=lambda path: path.stat().st_mtime_ns)
    cause = crashes[0].read_text(encoding="utf-8") if crashes else f"exit statuses {statuses}"
    return RuntimeError(f"A process of this run failed, or lost another node:\n{cause}")
