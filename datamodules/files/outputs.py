"""Files at paths that the user names. A command replaces only what it wrote itself, unless it is forced."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from datamodules.errors import UserError
from datamodules.files.cache import atomic, cache_folder, read_checked, write_checked
from datamodules.hashing import digest, digest_file


def in_the_way(path: Path) -> UserError:
    return UserError(f"{path} already holds something that this would overwrite. Choose another path, or add --force.")


def _receipt(path: Path, command: str) -> Path:
    return cache_folder("written") / digest([str(path.resolve()), command])


def check_file(path: Path, command: str, force: bool) -> None:
    """Refuses a file that `command` did not write, or that was changed since."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file.")
    if path.exists() and not force and read_checked(_receipt(path, command)) != {"file": digest_file(path)}:
        raise in_the_way(path)


@contextmanager
def output_file(path: Path, command: str, force: bool) -> Iterator[Path]:
    """Yields a draft that takes the name `path` once it is whole."""
    check_file(path, command, force)
    with atomic(path) as draft:
        yield draft
        check_file(path, command, force)  # Again, since the work may have taken hours.
    write_checked(_receipt(path, command), {"file": digest_file(path)})


def check_folder(folder: Path, force: bool) -> None:
    if folder.is_file():
        raise UserError(f"{folder} is a file. Name a folder.")
    if any(folder.glob("*")) and not force:
        raise in_the_way(folder)


@contextmanager
def output_folder(folder: Path, force: bool) -> Iterator[Path]:
    """Yields a draft. In a folder that exists, its files replace those of the same names and leave all others."""
    check_folder(folder, force)
    if not any(folder.glob("*")):
        with atomic(folder) as draft:
            yield draft
        return
    with atomic(staged := folder / ".new") as draft:
        yield draft
    for path in list(staged.iterdir()):
        path.replace(folder / path.name)
    staged.rmdir()
