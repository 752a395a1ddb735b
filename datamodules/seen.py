"""The rows that a checkpoint has learnt from, as hashes, so that it is never tested on them."""

import base64
from collections.abc import Iterable

import numpy as np

from datamodules.hashing import stable_hash


def hashes(keys: Iterable[str]) -> set[int]:
    return {stable_hash(key, 0) for key in keys}


def packed(seen: Iterable[int]) -> str:
    return base64.b64encode(np.array(sorted(seen), dtype="<i8").tobytes()).decode()


def unpacked(texts: Iterable[str]) -> set[int]:
    return {key for text in texts for key in np.frombuffer(base64.b64decode(text), dtype="<i8").tolist()}
