"""One cell of a study, carried out in this process or in one of its own."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.config import Request, resolve
from benchmarks.failures import explained
from benchmarks.libraries import as_program, exit_with_parent, library_call
from benchmarks.runs.watchers import WandbRun, Watchers
from datamodules.errors import UserError, first_line


@dataclass(frozen=True)
class Job:
    request: Request
    study_folder: Path
    name: str
    wandb: WandbRun | None = None
    merge: str | None = None
    adapters: tuple[str, ...] = ()
    """The checkpoints to merge before the result is scored."""


class Outcome(NamedTuple):
    folder_name: str
    error: str | None = None


def run_job(job: Job) -> Outcome:
    from benchmarks.runs.folder import folder_in
    from benchmarks.runs.merging import merge_adapters
    from benchmarks.runs.run import Run
    from lit_modules.hardware import dtype_of

    try:
        with explained():
            request = job.request
            if job.merge:
                adapter = merge_adapters(job.adapters, job.merge, None, request)
                request = replace(request, flags=request.flags | {"adapter": str(adapter)})
            settings = resolve(request)
            folder = folder_in(job.study_folder, job.name, settings.model_copy(update={"dtype": dtype_of(settings)}))
            Run(settings, folder, watchers=Watchers(wandb=job.wandb)).carry_out()
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
        return Outcome(job.name, message)
    return Outcome(folder.name)


def run_job_apart(job: Job, working_folder: Path, variables: Mapping[str, str]) -> Outcome:
    """Runs the job in a new process, so that whatever kills it leaves the study going."""
    with TemporaryDirectory(prefix="aislebench-") as scratch:
        Path(scratch, "job").write_bytes(pickle.dumps(job))
        command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()", scratch]
        with subprocess.Popen(
            command, cwd=working_folder, env={**os.environ, **variables}, stdin=subprocess.PIPE
        ) as child:
            status = child.wait()
        if Path(scratch, "outcome").exists():
            return pickle.loads(Path(scratch, "outcome").read_bytes())
    return Outcome(job.name, f"Its process ended with status {status}. If it was killed, memory may have run out.")


def main() -> None:
    exit_with_parent()
    as_program()
    scratch = Path(sys.argv[1])
    with library_call():
        outcome = run_job(pickle.loads((scratch / "job").read_bytes()))
    (scratch / "outcome").write_bytes(pickle.dumps(outcome))
