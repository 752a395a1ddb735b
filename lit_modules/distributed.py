"""The processes that share a run. With one process, every function here does the obvious."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, TorchElasticEnvironment
from torch import distributed as dist

from datamodules.errors import UserError
from lit_modules import slurm
from lit_modules.hardware import device_of
from lit_modules.settings import SystemSettings

Value = TypeVar("Value")
LONGEST_WAIT = timedelta(days=2)
"""Others wait while the first process downloads or summarises. A process that dies is noticed at once."""


def environment(settings: SystemSettings) -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    return slurm.SlurmStep(settings.devices) if slurm.is_task() else LightningEnvironment()


def was_launched() -> bool:
    """Whether this process is one of several that torchrun, srun or our own launcher started."""
    return slurm.is_task() or ("LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1)


def _gpu_index(cluster: ClusterEnvironment, settings: SystemSettings) -> int:
    visible = torch.cuda.device_count()
    if isinstance(cluster, slurm.SlurmStep) and cluster.has_own_gpus(visible):
        return 0
    if visible < settings.devices:
        raise UserError(f"PyTorch sees {visible} GPUs, and each process needs its own. Lower --devices.")
    return cluster.local_rank()


@contextmanager
def joined(settings: SystemSettings) -> Iterator[None]:
    cluster = environment(settings)
    wanted = settings.devices * settings.num_nodes
    if slurm.is_task():
        cluster.validate_settings(settings.devices, settings.num_nodes)
    elif (started := int(os.environ["WORLD_SIZE"])) != wanted:
        raise UserError(
            f"{started} processes were started, and --devices times --num-nodes is {wanted}. Make them agree."
        )
    if on_gpu := device_of(settings).type == "cuda":
        torch.cuda.set_device(_gpu_index(cluster, settings))
    from_environment = {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
        init_method="env://" if from_environment else f"tcp://{cluster.main_address}:{cluster.main_port}",
        rank=cluster.node_rank() * settings.devices + cluster.local_rank(),
        world_size=wanted,
        timeout=LONGEST_WAIT,
    )
    yield
    dist.destroy_process_group()


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def shard(things: Sequence[Value]) -> Sequence[Value]:
    return things[rank() :: world_size()]


def broadcast(compute: Callable[[], Value]) -> Value:
    """Only the first process computes it. All wait for it, and get it."""
    box = [compute() if rank() == 0 else None]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]  # type: ignore[return-value]


def gather(value: Value) -> list[Value]:
    """Every process's value in the first, and none in the others."""
    values = [value] * world_size() if rank() == 0 else []
    if world_size() > 1:
        dist.gather_object(value, values or None)
    return values


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """The first process fills the caches that the others then read."""
    if rank():
        broadcast(int)
    yield
    if not rank():
        broadcast(int)
