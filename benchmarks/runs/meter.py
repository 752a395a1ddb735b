"""Time and peak memory."""

import threading
import time

import psutil
import torch


class Meter:
    """Samples the process's memory, since the system's own peak would include earlier runs."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._stop = threading.Event()
        self._peak = 0
        self._start = time.perf_counter()

    def __enter__(self) -> "Meter":
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def _watch(self) -> None:
        while not self._stop.wait(0.1):
            self._peak = max(self._peak, self._process.memory_info().rss)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    @property
    def peak_memory_mb(self) -> float:
        """The GPU's, if one is in use."""
        if torch.cuda.is_initialized():
            return torch.cuda.max_memory_allocated() / 2**20
        return max(self._peak, self._process.memory_info().rss) / 2**20
