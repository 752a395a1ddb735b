"""The run folder."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from benchmarks.layers import flattened, merged
from benchmarks.migrate import read_config
from benchmarks.scoring.metrics import headline_of
from benchmarks.settings import RunSettings, run_settings, stored_settings
from datamodules.errors import UserError, first_line
from datamodules.files.cache import atomic, cache_folder, read_checked, write_checked, write_json, write_text
from datamodules.hashing import digest
from datamodules.samples import Result, Sample
from datamodules.settings import TaskSettings

FORMAT = 1
CONFIG = "config.yaml"
SAMPLES = "samples.jsonl"
RESULTS = "results.json"
STUDY_INDEX = "study.json"
GALLERY = "gallery.json"
CHOICE = "choice.json"


def run_name(settings: RunSettings) -> str:
    return f"{'+'.join(settings.task)}-{settings.method}-{digest(settings.identity())[:10]}"


def folder_in(parent: Path, name: str, settings: RunSettings) -> Path:
    """Gives the folder of this name, or else the one in which release 0.2 stored the same run under another."""
    if not (parent / name).exists():
        for path in sorted(parent.glob(f"{name.rpartition('-')[0]}-*/{CONFIG}")):
            with suppress(UserError):
                if b"data_version" not in path.read_bytes() and _is_run_of(path.parent, settings):
                    return path.parent
    return parent / name


def _is_run_of(folder: Path, settings: RunSettings) -> bool:
    saved = _saved_settings(folder)
    return saved.module == settings.module and run_settings(saved.model_dump()).identity() == settings.identity()


def default_folder(settings: RunSettings) -> Path:
    return folder_in(Path("runs"), run_name(settings), settings)


def _saved_settings(folder: Path) -> RunSettings:
    config = read_config(folder / CONFIG)
    return stored_settings(merged(config, *config.pop("methods", {}).values()))


def is_whole(task: TaskSettings, rows: dict[str, Any]) -> bool:
    return task.ranks_queries or rows["test"]["used"] == rows["test"]["available"]


class Results(dict[str, Any]):
    """The content of a finished run's `results.json`, with the way to the rest of its folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        try:
            super().__init__(json.loads((self.folder / RESULTS).read_bytes()))
            version = int(self["format"])
        except OSError as error:
            raise UserError(
                f"{folder} is not a finished run: it has no {RESULTS}. Pass a folder from runs/, or finish the run."
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self.folder / RESULTS} is damaged ({first_line(error)}). Restore it, or run again."
            ) from error
        if version > FORMAT:
            raise UserError(f"{folder} has format {version}, which is newer than {FORMAT}. Upgrade aislebench.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Its settings' class may be one that another process has not imported."""
        return Results, (self.folder,)

    @cached_property
    def settings(self) -> RunSettings:
        return _saved_settings(self.folder)

    @property
    def method_results(self) -> list[Result]:
        """The results of the method, and none of a floor."""
        return [result for result in self["results"] if not result["floor"]]

    @property
    def checkpoint(self) -> str | None:
        return next((result["checkpoint"] for result in self.method_results), None)

    @cached_property
    def choice(self) -> dict[str, Any] | None:
        """The content of `choice.json`, if `choose` wrote this folder."""
        path = self.folder / CHOICE
        return json.loads(path.read_bytes()) if path.exists() else None

    def merit(self, result: Result) -> float:
        """Gives a result's headline metric, with the sign that makes more of it better."""
        name, sign = headline_of(self.settings.tasks[result["task"]])
        return sign * result["metrics"][name]["value"]

    def whole_groups(self, task: str) -> bool:
        """Tells whether no group of the task's test sample was thinned."""
        return is_whole(self.settings.tasks[task], self["rows"][task])

    def gallery(self, task: str) -> list[dict[str, Any]]:
        path = self.folder / GALLERY
        return json.loads(path.read_bytes()).get(task, []) if path.exists() else []

    def samples(self) -> Iterator[Sample]:
        path = self.folder / SAMPLES
        count = 0
        try:
            with path.open("rb") as file:
                for line in filter(bytes.strip, file):
                    count += 1
                    yield json.loads(line)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read sample {count} of {path}: {first_line(error)}. Restore the file.") from error
        if count != (expected := sum(result["n"] for result in self["results"])):
            raise UserError(f"{path} has {count} samples, and {RESULTS} counts {expected}. Restore the file.")


class RunFolder:
    def __init__(self, path: Path, settings: RunSettings, inputs: dict[str, Any]) -> None:
        """`inputs` fingerprints what the settings only name: the data, the model and the adapter."""
        self.path = path
        self.settings = settings
        self.inputs = inputs
        self.progress = path / "progress"

    @property
    def finished(self) -> bool:
        return (self.path / RESULTS).exists()

    def check(self) -> None:
        """Refuse a folder that holds anything but this same run."""
        cure = "Pass another folder to --out, or add --force to replace it."
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Pass a folder to --out.")
        if self.finished:
            results = Results(self.path)
            inputs = {key: results[key] for key in self.inputs if key in results}
        elif begun := read_checked(self.progress / "inputs.json"):
            inputs = begun
        elif any((self.path / name).exists() for name in (CONFIG, SAMPLES, GALLERY)) or any(
            self.progress.glob("[!.]*")
        ):
            raise UserError(f"{self.path} holds files that this run would overwrite. {cure}")
        else:
            return
        # Settings come first, since a changed setting often changes the inputs too.
        pairs = [(inputs, {key: self.inputs.get(key) for key in inputs})]  # An older run may record fewer.
        if (self.path / CONFIG).exists():
            saved = _saved_settings(self.path)
            if saved.module == self.settings.module:
                saved = run_settings(saved.model_dump())
            pairs.insert(0, (saved.identity(), self.settings.identity()))
        for before, now in ((flattened(old), flattened(new)) for old, new in pairs):
            # Other rules of reading matter only if they give other data, which the fingerprints show.
            keys = [
                key for key in before | now if before.get(key) != now.get(key) and not key.endswith(".data_version")
            ]
            # Another task changes all of the task's settings, and naming those would hide the cause.
            named = ["task"] if "task" in keys else keys[:4]
            if named:
                changes = "; ".join(f"{key} was {before.get(key)} and is now {now.get(key)}" for key in named)
                raise UserError(f"{self.path} holds a different run: {changes}. {cure}")

    def make_room(self) -> None:
        """Removes the files of a run that is not this one. Files of other names stay."""
        try:
            self.check()
        except UserError:
            if self.path.is_file():
                raise
            with self._lock():
                for name in (RESULTS, CONFIG, SAMPLES, GALLERY, CHOICE):
                    (self.path / name).unlink(missing_ok=True)
                shutil.rmtree(self.progress, ignore_errors=True)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """It lies in the cache, since Windows cannot delete a folder that holds a lock."""
        try:
            lock = FileLock(cache_folder("locks") / digest(str(self.path.resolve()))).acquire(blocking=False)
        except Timeout as error:
            raise UserError(f"Another process is working in {self.path}. Wait for it to end.") from error
        with lock:
            yield

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.check()  # Again, since loading the model took a while.
        existed = self.path.exists()
        with self._lock():
            self.progress.mkdir(parents=True, exist_ok=True)
            if not self.finished:
                for name in (CONFIG, SAMPLES, RESULTS, GALLERY):
                    for draft in self.path.glob(f".{name}.{'?' * 8}"):
                        draft.unlink()  # A run that was killed left it.
                write_checked(self.progress / "inputs.json", self.inputs)
                write_text(
                    self.path / CONFIG,
                    yaml.safe_dump(self.settings.as_config(), sort_keys=False, allow_unicode=True),
                )
            try:
                yield
            except Exception:
                # With nothing to resume, the folder must not stand in the way of a mended command.
                if not any(self.progress.glob("*/*/*.json")):
                    (self.path / CONFIG).unlink()
                    shutil.rmtree(self.progress)
                    if not (existed or any(self.path.iterdir())):
                        self.path.rmdir()
                raise
            shutil.rmtree(self.progress)

    def write_samples(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Pass the samples on while writing them."""
        with atomic(self.path / SAMPLES) as draft, draft.open("w", encoding="utf-8") as file:
            for sample in samples:
                file.write(json.dumps(sample) + "\n")
                yield sample

    def write_gallery(self, questions: dict[str, Any]) -> None:
        write_json(self.path / GALLERY, questions)

    def finish(self, content: dict[str, Any]) -> None:
        write_json(self.path / RESULTS, {"format": FORMAT, **content, **self.inputs})
