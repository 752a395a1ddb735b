"""The large libraries: imported quickly, and kept from printing."""

import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.failures import explained

LIBRARIES = ("lightning.pytorch", "lightning.fabric", "transformers", "huggingface_hub", "datasets", "peft", "torch")


@contextmanager
def _light_on_garbage() -> Iterator[None]:
    """Importing makes a million objects that live on, and each search for garbage among them takes 0.4 s."""
    if "lightning" in sys.modules or not gc.isenabled():
        gc.collect()  # An earlier run's Trainer and model refer to each other.
        yield
        return
    gc.disable()
    try:
        import lightning  # noqa: F401

        gc.freeze()
        gc.enable()
        yield
    finally:
        gc.enable()
        gc.unfreeze()


@contextmanager
def quiet_libraries() -> Iterator[None]:
    with _light_on_garbage(), explained(), _quiet():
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
        with warnings.catch_warnings(action="ignore"):
            for logger in levels:
                logger.setLevel(logging.ERROR)
            yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        for logger, level in levels.items():
            logger.setLevel(level)
