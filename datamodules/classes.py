"""Classes that settings name as `module:Class`: sources, methods, metrics and floors."""

import importlib.util
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from datamodules.errors import UserError
from datamodules.hashing import digest_file, digest_files

PACKAGES = ("benchmarks", "lit_modules", "datamodules")
_imported: dict[str, tuple[Path, str]] = {}
"""By module of the user's, the file that it was imported from and that file's hash."""


def named_class(name: str, parent: type = object) -> Any:
    """Looks in the working directory too, after everything that is installed."""
    module = name.partition(":")[0]
    _forget_if_changed(module)
    path_before = list(sys.path)
    sys.path.append(str(Path.cwd()))
    try:
        if module not in sys.modules:
            importlib.invalidate_caches()
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import '{name}': {error}. Write it as package.module:Class.") from error
    finally:
        sys.path[:] = path_before
    if not (isinstance(found, type) and issubclass(found, parent)):
        raise UserError(f"{name} must be a subclass of {parent.__module__}.{parent.__name__}.")
    file = _file_of(module)
    if file and file.is_relative_to(Path.cwd()) and "site-packages" not in file.parts:
        _imported.setdefault(module, (file, digest_file(file)))
    return found


def _forget_if_changed(module: str) -> None:
    """A notebook would otherwise go on with the code from before an edit."""
    if module not in _imported:
        return
    file, imported_hash = _imported[module]
    if not (file.is_relative_to(Path.cwd()) and file.exists() and digest_file(file) == imported_hash):
        del _imported[module]
        sys.modules.pop(module, None)
        # Python trusts its compiled copy if an edit kept the size and the second.
        Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)


def _file_of(module: str) -> Path | None:
    """Gives the file of a module that is not ours."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if file and module.partition(".")[0] not in PACKAGES else None


def code_hash(cls: type) -> str | None:
    """Gives a hash of the user's files that define the class and its parents, or None for a class of ours."""
    ours = next(parent for parent in cls.__mro__ if parent.__module__.partition(".")[0] in PACKAGES)
    files = {_file_of(parent.__module__) for parent in cls.__mro__ if parent not in ours.__mro__} - {None}
    return digest_files(filter(None, files)) if files else None
