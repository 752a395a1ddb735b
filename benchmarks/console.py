"""Results go to standard output, and progress to standard error. Libraries say nothing."""

import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from benchmarks.failures import explained

LIBRARIES = (
    "lightning.pytorch",
    "lightning.fabric",
    "transformers",
    "huggingface_hub",
    "datasets",
    "peft",
    "torch",
)


def _console(stderr: bool) -> Console:
    # Markup stays off, so that brackets in a user's text are printed as they are.
    on_screen = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        quiet=_is_follower(),
        markup=False,
        emoji=False,
        highlight=False,
        width=None if on_screen else 200,
    )


def show(*things: Any) -> None:
    for thing in things:
        _console(stderr=False).print(thing, soft_wrap=isinstance(thing, str))


def _is_follower() -> bool:
    """Of a run's processes, only the first speaks."""
    return "lit_modules.world" in sys.modules and sys.modules["lit_modules.world"].rank() > 0


def note(text: str) -> None:
    _console(stderr=True).print(text, soft_wrap=True)


def progress_bar() -> Progress:
    console = _console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=console.quiet or not console.is_terminal,
        refresh_per_second=2,
    )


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
