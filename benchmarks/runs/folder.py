"""The run folder."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from benchmarks.layers import flattened, merged, validated
from benchmarks.migrate import read_config
from benchmarks.scoring.metrics import Sample, direction
from benchmarks.settings import RunSettings
from datamodules.errors import UserError, first_line
from datamodules.files.cache import atomic, cache_folder, read_checked, write_checked, write_json, write_text
from datamodules.hashing import digest
from datamodules.settings import TaskSettings

FORMAT = 1
CONFIG, SAMPLES, RESULTS, STUDY_INDEX = "config.yaml", "samples.jsonl", "results.json", "study.json"
GALLERY = "gallery.json"


def default_folder(settings: RunSettings) -> Path:
    return Path("runs", f"{'+'.join(settings.task)}-{settings.method}-{digest(settings.identity())[:10]}")


def _saved_settings(folder: Path) -> RunSettings:
    config = read_config(folder / CONFIG)
    return validated(RunSettings, merged(config, *config.pop("methods", {}).values()))


def merit(results: "Results", result: dict[str, Any]) -> float:
    """Gives a result's headline metric, with the sign that makes more of it better."""
    name = results.settings.tasks[result["task"]].metrics[0]
    return direction(name) * result["metrics"][name]["value"]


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

    @cached_property
    def settings(self) -> RunSettings:
        return _saved_settings(self.folder)

    def whole_groups(self, task: str) -> bool:
        """Tells whether no group of the task's test sample was thinned."""
        return is_whole(self.settings.tasks[task], self["rows"][task])

    def gallery(self, task: str) -> list[dict[str, Any]]:
        path = self.folder / GALLERY
        return json.loads(path.read_bytes()).get(task, []) if path.exists() else []

    def samples(self) -> Iterator[Sample]:
        path, count = self.folder / SAMPLES, 0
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
        self.path, self.settings, self.inputs = path, settings, inputs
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
            pairs.insert(0, (_saved_settings(self.path).identity(), self.settings.identity()))
        for before, now in ((flattened(old), flattened(new)) for old, new in pairs):
            changes = [
                f"{key} was {before.get(key)} and is now {now.get(key)}"
                for key in before | now
                # Other rules of reading matter only if they give other data, which the fingerprints show.
                if before.get(key) != now.get(key) and not key.endswith(".data_version")
            ]
            if changes:
                raise UserError(f"{self.path} holds a different run: {'; '.join(changes[:4])}. {cure}")

    def make_room(self) -> None:
        """Removes the files of a run that is not this one. Files of other names stay."""
        try:
            self.check()
        except UserError:
            if self.path.is_file():
                raise
            with self._lock():
                for name in (RESULTS, CONFIG, SAMPLES, GALLERY):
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
                for draft in (
                    own for name in (CONFIG, SAMPLES, RESULTS, GALLERY) for own in self.path.glob(f".{name}.{'?' * 8}")
                ):
                    draft.unlink()  # Left by a run that was killed.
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
