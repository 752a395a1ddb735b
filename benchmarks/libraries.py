"""The large libraries, kept quiet for the length of a call. Only our own program tunes its whole process."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.failures import explained
from datamodules.environment import variables_set

LIBRARIES = ("lightning.pytorch", "lightning.fabric", "transformers", "huggingface_hub", "datasets", "peft", "torch")
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# oneDNN would keep buffers for its last 1,024 matrix shapes, and packs come in all sizes: that is gigabytes.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96", "LRU_CACHE_CAPACITY": "96"}


def is_debugging() -> bool:
    return os.environ.get("AISLEBENCH_DEBUG", "0") not in ("", "0")


def as_program() -> None:
    """Tunes a process that is ours alone. A library call never does this."""
    # Imports make a million objects that live on, and each full search for garbage among them takes 0.4 s.
    gc.set_threshold(200_000, 20, 100)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":  # It would return each pack's memory, only to fault it in for the next.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 * 2**20)


def exit_with_parent() -> None:
    """The parent holds the other end of standard input, so this ends a child whose parent is killed."""
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()


@contextmanager
def plain_call() -> Iterator[None]:
    """Leaves the caller's warning filters, random state and `sys.path` as it found them. It imports no torch."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action=None if is_debugging() else "ignore"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        stack.enter_context(explained())
        yield


@contextmanager
def library_call() -> Iterator[None]:
    """Does the same for the environment and for torch's random state, and keeps the large libraries quiet."""
    with plain_call(), ExitStack() as stack:
        stack.enter_context(variables_set({name: os.environ.get(name, size) for name, size in KERNEL_CACHES.items()}))
        if "lightning" in sys.modules:
            gc.collect()  # An earlier run's Trainer and model refer to each other.
        import torch

        stack.enter_context(torch.random.fork_rng(devices=[]))
        if not is_debugging():
            stack.enter_context(_quiet())
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    import lightning  # noqa: F401  Both set their log levels on import.
    from transformers.utils import logging as transformers_logging

    levels = {logger: logger.level for logger in map(logging.getLogger, LIBRARIES)}
    # The hook hides transformers' own bars and leaves those of downloads.
    hook = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        warnings.simplefilter("ignore")  # The imports have put their own filters first.
        for logger in levels:
            logger.setLevel(logging.ERROR)
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        for logger, level in levels.items():
            logger.setLevel(level)
