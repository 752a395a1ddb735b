"""Seeding that leaves the caller's random numbers as they were."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        seed_device(seed)
        yield


def seed_device(seed: int) -> None:
    """Seeds the CPU and this process's GPU. torch.manual_seed would also reach the GPUs of others."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
