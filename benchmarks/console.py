"""Results go to standard output, and progress to standard error."""

import re
import sys
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A title or a model's output may hold control characters, which a terminal would obey."""
    return CONTROL.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))


class _TextConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def _console(stderr: bool) -> Console:
    # Markup stays off, so that brackets in a user's text are printed as they are.
    on_screen = (sys.stderr if stderr else sys.stdout).isatty()
    return _TextConsole(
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
    """Of a run's processes, only the first speaks. Importing `distributed` just to ask would load torch."""
    return "lit_modules.distributed" in sys.modules and sys.modules["lit_modules.distributed"].rank() > 0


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
