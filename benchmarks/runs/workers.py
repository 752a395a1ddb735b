"""Where a study's cells run: in this process, side by side on this machine, or on a Ray cluster."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import Queue
from typing import NamedTuple

import torch

from benchmarks.runs.cells import Job, Outcome, run_job, run_job_apart
from benchmarks.settings import RunSettings
from datamodules.environment import variables_set
from datamodules.errors import UserError, first_line
from datamodules.files.cache import cache_folder


class Workers(NamedTuple):
    run: Callable[[Job], Outcome]
    slots: int | None
    """How many jobs may run at once, or None where they run in turn in this process."""


def _in_this_process(job: Job) -> Outcome:
    outcome = run_job(job)
    gc.collect()  # A Trainer and its module refer to each other, and would keep the model in memory.
    return outcome


def _variables(threads: int) -> dict[str, str]:
    """Gives what a cell's process needs in order to find this code and share this cache."""
    return {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, threads))),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "AISLEBENCH_CACHE": str(cache_folder()),
    }


def gpu_count(settings: RunSettings) -> int:
    return torch.cuda.device_count() if settings.device != "cpu" else 0


def slot_variables(slots: int, gpus: int, devices: int) -> list[dict[str, str]]:
    """Gives each slot its own GPUs, or shares them out in turn where the slots are more."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    variables = []
    for slot in range(slots):
        chosen = [visible[(slot * devices + place) % gpus] for place in range(devices if gpus else 0)]
        variables.append(_variables(torch.get_num_threads() // slots) | {"CUDA_VISIBLE_DEVICES": ",".join(chosen)})
    return variables


def _local(slots: int, gpus: int, devices: int) -> Workers:
    free = Queue[dict[str, str]]()
    for variables in slot_variables(slots, gpus, devices):
        free.put(variables)

    def run(job: Job) -> Outcome:
        variables = free.get()
        try:
            return run_job_apart(job, Path.cwd(), variables)
        finally:
            free.put(variables)

    return Workers(run, slots)


@contextmanager
def _on_ray(address: str, slots: int | None, settings: RunSettings) -> Iterator[Workers]:
    try:
        import ray
    except ImportError as error:
        raise UserError("--cluster needs Ray. Install the extra: pip install 'ray>=2.50'.") from error
    if ":" not in address and address != "auto":  # With `local`, Ray would start a cluster with its own defaults.
        raise UserError(f"--cluster takes the HOST:PORT of a running Ray cluster's head, and '{address}' is not one.")
    try:
        ray.init(address=address, include_dashboard=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the Ray cluster at {address}: {first_line(error)}") from error
    try:
        gpus = int(ray.cluster_resources().get("GPU", 0)) if settings.device != "cpu" else 0
        cpus = int(ray.cluster_resources().get("CPU", 1))
        variables = _variables(1)
        threads = int(variables["OMP_NUM_THREADS"])
        # A cell whose worker or node dies is run again on another, from its saved progress.
        remote = ray.remote(num_cpus=threads, num_gpus=settings.devices if gpus else 0, max_retries=2)(run_job_apart)

        def run(job: Job) -> Outcome:
            try:
                return ray.get(remote.remote(job, Path.cwd(), variables))
            except ray.exceptions.RayError as error:
                return Outcome(job.name, f"Ray lost it: {first_line(error)}")

        yield Workers(run, slots or max(1, gpus // settings.devices if gpus else cpus // threads))
    finally:
        ray.shutdown()


@contextmanager
def workers(parallel: int | None, cluster: str | None, settings: RunSettings) -> Iterator[Workers]:
    if parallel is not None and parallel < 1:
        raise UserError("--parallel must be at least 1.")
    gpus = gpu_count(settings)
    if cluster:
        variables = {"RAY_USAGE_STATS_ENABLED": "0"}
        if cluster.startswith(("127.0.0.1:", "localhost:")):
            # Ray would otherwise look for a route to a public address, and use that interface instead.
            variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        with variables_set(variables), _on_ray(cluster, parallel, settings) as on_ray:
            yield on_ray
    elif parallel or gpus // settings.devices > 1:
        yield _local(parallel or gpus // settings.devices, gpus, settings.devices)
    else:
        yield Workers(_in_this_process, None)
