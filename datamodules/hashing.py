"""Hashes that are the same on every machine."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    return digest([(path.name, digest_file(path)) for path in sorted(paths)])


def stable_hash(key: str, seed: int) -> int:
    """A random 63-bit number that depends on nothing but its arguments."""
    return xxhash.xxh64_intdigest(key.encode(), seed) >> 1
