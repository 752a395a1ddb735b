"""`make gpu-check`: the GPU tests and the timing of Llama-2-7B's shape, as Markdown tables. It uses no network."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "offline"}
ENGINE = ("torch", "transformers", "numpy")
RUNS = (*ENGINE, "accelerate", "datasets", "lightning", "peft", "platformdirs", "pydantic", "rich", "pytest")
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings")


class Check(NamedTuple):
    name: str
    needs: Sequence[str]
    arguments: Sequence[str]
    """For Python."""
    seconds: int
    """After which it is stopped. Together they stay under ten minutes."""


CHECKS = (
    Check(
        "engine tests", (*ENGINE, "peft", "pytest"), (*PYTEST, "--noconftest", "tests/gpu/test_engine_on_gpu.py"), 90
    ),
    Check("whole runs", RUNS, (*PYTEST, "tests/gpu/test_runs_on_gpu.py::test_a_method"), 120),
    Check("8-bit run", (*RUNS, "bitsandbytes"), (*PYTEST, "tests/gpu/test_runs_on_gpu.py", "-k", "8_bits"), 70),
    Check("Llama-2-7B's shape", (*ENGINE, "peft"), ("-m", "benchmarks.speed", "shape"), 290),
)


class Outcome(NamedTuple):
    verdict: str
    failed: bool = False
    output: str = ""


def carry_out(check: Check) -> Outcome:
    """Each check has a process of its own, so that it finds the GPU's memory free."""
    if missing := [name for name in check.needs if not find_spec(name)]:
        return Outcome(f"skipped: needs {', '.join(missing)}")
    start = time.monotonic()
    try:
        process = subprocess.run(
            [sys.executable, *check.arguments],
            cwd=ROOT,
            env=os.environ | OFFLINE,
            capture_output=True,
            text=True,
            timeout=check.seconds,
        )
    except subprocess.TimeoutExpired:
        return Outcome(f"stopped after {check.seconds} s", failed=True)
    if process.returncode:
        return Outcome("failed", failed=True, output=process.stdout + process.stderr)
    if "pytest" in check.arguments:
        return Outcome(process.stdout.strip().splitlines()[-1])
    return Outcome(f"timed in {time.monotonic() - start:.0f} s", output=process.stdout)


def report(checks: Sequence[Check]) -> bool:
    """Prints the tables, and returns whether nothing failed."""
    print("| Check | Result |\n|---|---|")
    outcomes = []
    for check in checks:
        outcomes.append(carry_out(check))
        print(f"| {check.name} | {outcomes[-1].verdict} |", flush=True)
    for outcome in outcomes:
        if outcome.output:
            print(f"\n{outcome.output.rstrip()}", file=sys.stderr if outcome.failed else sys.stdout)
    return not any(outcome.failed for outcome in outcomes)


def main() -> int:
    import torch

    if not torch.cuda.is_available():
        print("PyTorch sees no GPU, so nothing was checked.", file=sys.stderr)
        return 2
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft") if find_spec(name))
    print(f"{torch.cuda.get_device_name()}, with {versions}\n")
    return 0 if report(CHECKS) else 1


if __name__ == "__main__":
    raise SystemExit(main())
