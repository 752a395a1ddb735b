"""Official files, downloaded once."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from datamodules.errors import UserError, first_line
from datamodules.files.cache import cache_folder, read_checked, write_checked
from datamodules.hashing import digest_file


class Remote(NamedTuple):
    url: str
    sha256: str | None = None

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def fetch(dataset: str, files: Sequence[Remote]) -> Path:
    """The folder that holds `files`. A file gets its name only when it is whole and its checksum is right."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    folder = cache_folder("data", dataset)
    mirror = os.environ.get("AISLEBENCH_MIRROR", "").rstrip("/")
    with FileLock(f"{folder}.lock"):
        for file in files:
            path = folder / file.name
            record = cache_folder("checksums", dataset) / file.name
            if path.exists() and read_checked(record) in (None, {"file": digest_file(path)}):
                continue
            path.unlink(missing_ok=True)  # It was damaged in the cache.
            url = f"{mirror}/{file.name}" if mirror else file.url
            try:
                pooch.retrieve(url, file.sha256, fname=file.name, path=folder, progressbar=True)
            except ValueError as error:
                raise UserError(
                    f"The download of {url} is cut off or altered: its checksum is wrong. "
                    "It was discarded. Run the command again."
                ) from error
            except OSError as error:
                raise UserError(
                    f"The download of {url} failed or was cut off: {first_line(error)}\n"
                    "Run the command again, or download the file yourself and pass its folder to --data."
                ) from error
            write_checked(record, {"file": digest_file(path)})
    return folder
