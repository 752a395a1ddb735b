"""How it is judged. Its functions mirror the command line."""

from typing import Any

from datamodules.errors import UserError

__all__ = ["UserError"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `lightning --help` needs nothing but argparse.
    if name in ("run", "study", "compare", "merge", "score", "explain", "predict", "export", "publish", "data"):
        from benchmarks import commands

        return getattr(commands, name)
    raise AttributeError(f"module 'benchmarks' has no attribute '{name}'")
