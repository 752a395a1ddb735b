"""Parquet files, checked before they are read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from datamodules.errors import UserError, first_line

BATCH_ROWS = 8192


def find_file(folder: Path, pattern: str) -> Path:
    """The file in `folder`, or up to two folders below it, as in a clone of the publisher's repository."""
    found = next(filter(None, (sorted(folder.glob("*/" * depth + pattern)) for depth in range(3))), [])
    if not found:
        raise UserError(f"{folder} holds no {pattern}. Pass the folder that does, or use --data official.")
    if len(found) > 1:
        raise UserError(f"Both {found[0]} and {found[1]} match {pattern}. Pass a folder that holds only one.")
    return found[0]


class Parquet:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        with self._reading():
            with path.open("rb") as file:
                if file.read(23) == b"version https://git-lfs":
                    raise UserError(
                        f"{path} is a Git LFS pointer, not the data. "
                        "Run `git lfs pull` in its repository, or use --data official."
                    )
            self.file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        self.schema = self.file.schema_arrow
        self._names = {name.strip().lower(): name for name in self.schema.names}
        if missing := [column for column in columns if column not in self._names]:
            raise UserError(
                f"{path} has no column '{missing[0]}'. It has: {', '.join(self.schema.names)}. "
                "Add or rename the column."
            )
        self.columns = list(columns)

    def read(self) -> pa.Table:
        with self._reading():
            return self.file.read([self._names[name] for name in self.columns]).rename_columns(self.columns)

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._reading():
            for batch in self.file.iter_batches(BATCH_ROWS, columns=[self._names[name] for name in self.columns]):
                yield batch.rename_columns(self.columns)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowInvalid, OSError) as error:
            raise UserError(
                f"{self.path} is cut off or is not a Parquet file ({first_line(error)}). Download it again."
            ) from error
