"""The code that an export needs, copied into it as the package `predictor`, so that it loads without aislebench."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import packages_distributions, version
from pathlib import Path

PACKAGE = "predictor"
OURS = ("datamodules", "lit_modules")
ROOT = Path(__file__).parents[2]
OPENING = f'''"""Made by aislebench. `load(folder).predict(rows)` answers with the model in that folder."""

from {PACKAGE}.lit_modules.standalone.predictor import Predictor as load
'''


def _source(module: str) -> Path:
    return ROOT.joinpath(*module.split(".")).with_suffix(".py")


def _imports(text: str) -> Iterator[str]:
    """Leaves out those within functions and those for annotations, which predicting never reaches."""
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if _source(name).exists() else node.module for name in names)


def write_bundle(folder: Path, loaders: Iterable[str]) -> None:
    """Also writes `requirements.txt`."""
    waiting = [f"lit_modules.standalone.{name}" for name in ("predictor", *loaders)]
    libraries = set()
    while waiting:
        module = waiting.pop()
        copy = folder / PACKAGE / _source(module).relative_to(ROOT)
        if module.partition(".")[0] not in OURS:
            libraries.add(module.partition(".")[0])
        elif not copy.exists():
            text = _source(module).read_text(encoding="utf-8")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(re.sub(rf"from ({'|'.join(OURS)})\b", rf"from {PACKAGE}.\1", text), encoding="utf-8")
            waiting += _imports(text)
    (folder / PACKAGE / "__init__.py").write_text(OPENING)
    owners = packages_distributions()
    needed = sorted({owners[name][0] for name in libraries - sys.stdlib_module_names})
    lines = (f"{name}>={version(name).partition('+')[0]}\n" for name in needed)
    (folder / "requirements.txt").write_text("".join(lines))
