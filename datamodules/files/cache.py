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

from datamodules.hashing import digest, digest_file, digest_files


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


def write_checked(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({**content, "checksum": digest(content)}))


def read_checked(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return content if content.pop("checksum", None) in (None, digest(content)) else None


def built_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Built again if any file in it has changed."""

    def contents() -> dict[str, str]:
        return {"files": digest_files(filter(Path.is_file, folder.rglob("*")))}

    with FileLock(f"{folder}.lock"):
        if read_checked(record := Path(f"{folder}.json")) != contents():
            shutil.rmtree(folder, ignore_errors=True)
            with atomic(folder) as draft:
                draft.mkdir()
                build(draft)
            write_checked(record, contents())
    return folder


def _entry(kind: str, key: Any) -> Path:
    name = digest(key)
    return cache_folder(kind, name[:2]) / name


def look_up(kind: str, key: Any) -> Path | None:
    """The file stored for `key`. Its name holds its checksum, so a damaged one counts as missing."""
    entry = _entry(kind, key)
    return next((path for path in entry.glob("[!.]*") if path.name == digest_file(path)), None)


def store(kind: str, key: Any, write: Callable[[Path], object]) -> Path:
    entry = _entry(kind, key)
    with atomic(new := entry / f".{uuid.uuid4().hex}") as draft:
        write(draft)
    return new.replace(entry / digest_file(new))


def cached(kind: str, key: Any, write: Callable[[Path], object]) -> Path:
    with FileLock(f"{_entry(kind, key)}.lock"):
        return look_up(kind, key) or store(kind, key, write)
