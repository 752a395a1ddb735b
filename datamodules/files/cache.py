"""The cache folder, and writes that an interruption cannot leave half done."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path


def cache_folder(*parts: str) -> Path:
    folder = Path(os.environ.get("AISLEBENCH_CACHE") or user_cache_path("aislebench"), *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder to. It takes the name `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def built_once(folder: Path, build: Callable[[Path], None]) -> Path:
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic(folder) as draft:
                draft.mkdir()
                build(draft)
    return folder
