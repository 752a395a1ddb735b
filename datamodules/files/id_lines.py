"""Text files in which each line is a number and then the numbers of its items."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import UserError, first_line

BLOCK_BYTES = 2**24
SEPARATORS = bytes.maketrans(b',;"\r', b"   \n")


class IdLines(NamedTuple):
    owners: np.ndarray
    starts: np.ndarray
    items: np.ndarray

    def by_owner(self) -> dict[str, np.ndarray]:
        """Each owner's items in order, without repeats. Several lines of one owner are joined."""
        joined: dict[str, dict[int, None]] = {}
        for owner, start, end in zip(self.owners.tolist(), self.starts[:-1], self.starts[1:], strict=True):
            joined.setdefault(str(owner), {}).update(dict.fromkeys(self.items[start:end].tolist()))
        return {owner: np.array(list(items), dtype=np.int32) for owner, items in joined.items()}


def read_id_lines(path: Path, count: int) -> IdLines:
    """Item numbers must lie below `count`."""
    owners = [np.zeros(0, dtype=np.int64)]
    lengths = [np.zeros(1, dtype=np.int64)]
    items = [np.zeros(0, dtype=np.int32)]
    with path.open("rb") as file:
        while block := b"".join(file.readlines(BLOCK_BYTES)):
            lines = [line.strip() for line in block.removeprefix(BOM_UTF8).translate(SEPARATORS).split(b"\n")]
            try:
                words = pc.ascii_split_whitespace(pa.array(filter(None, lines), pa.binary()).cast(pa.string()))
                numbers = words.values.cast(pa.int64()).to_numpy()
                firsts = words.offsets.to_numpy()
            except pa.ArrowInvalid as error:
                raise UserError(
                    f"{path} must hold lines of whole numbers in UTF-8, and no header ({first_line(error)[:120]})."
                ) from error
            members = np.delete(numbers, firsts[:-1])
            if (strays := np.flatnonzero((members < 0) | (members >= count))).size:
                line = np.searchsorted(firsts[:-1] - np.arange(len(words)), strays[0], side="right") - 1
                raise UserError(
                    f"{path}: the line of {numbers[firsts[line]]} names item {members[strays[0]]}, "
                    f"but item ids run from 0 to {count - 1}. Mend the line."
                )
            owners.append(numbers[firsts[:-1]])
            lengths.append(np.diff(firsts) - 1)
            items.append(members.astype(np.int32))
    return IdLines(np.concatenate(owners), np.concatenate(lengths).cumsum(), np.concatenate(items))
