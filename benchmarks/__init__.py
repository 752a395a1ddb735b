"""How it is judged. Its functions mirror the command line."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

for _package in ("datamodules", "lit_modules"):
    _spec = find_spec(_package)
    _places = [Path(place) for place in (_spec and _spec.submodule_search_locations) or ()]
    if _spec and Path(__file__).parents[1] / _package not in _places:
        raise SystemExit(f"Error: {next(iter(_places), _spec.origin)} hides aislebench's own {_package}. Rename it.")

from datamodules.errors import UserError  # noqa: E402

__all__ = ["UserError"]
COMMANDS = (
    "choose",
    "run",
    "load",
    "study",
    "compare",
    "merge",
    "score",
    "explain",
    "predict",
    "export",
    "publish",
    "data",
)


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `lightning --help` needs nothing but argparse.
    if name in COMMANDS:
        return getattr(import_module("benchmarks.commands"), name)
    raise AttributeError(f"module 'benchmarks' has no attribute '{name}'")
