"""One run: a method and the floors, on one task or a mix."""

import gc
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from benchmarks.config import FLOORS_ONLY
from benchmarks.console import note, progress_bar
from benchmarks.report.terminal import account_lines, rows_line
from benchmarks.runs.checkpoints import best_of_search, planned_cards, search_points, train_once
from benchmarks.runs.folder import RESULTS, Results, RunFolder, default_folder
from benchmarks.runs.launch import launch
from benchmarks.runs.outcome import Fitted, write_outcome
from benchmarks.runs.predict import Predictions
from benchmarks.scoring.extras import ExtraMetric
from benchmarks.scoring.metrics import Measure
from benchmarks.settings import RunSettings
from datamodules import seen
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_checked
from datamodules.hashing import digest_file
from datamodules.item_prompts import FROM_PHOTO
from datamodules.module import ShopDataModule
from datamodules.sources.choose import named_class
from lit_modules import world
from lit_modules.adapters.card import Base, Card, read_card, weights_hash
from lit_modules.baselines.api import ApiModel
from lit_modules.baselines.floor_names import floor_class
from lit_modules.features.summaries import ItemSteps, no_photos, wanted_fields
from lit_modules.hardware import device_of, dtype_of, tune_memory
from lit_modules.learner import Learner
from lit_modules.pretrained import Pretrained, locate
from lit_modules.settings import SystemSettings
from lit_modules.system import System


def load_data(settings: RunSettings, learn_from: str = "train", must_train: bool = True) -> ShopDataModule:
    data = ShopDataModule(
        {name: settings.tasks[name] for name in settings.task},
        keep_out={name: settings.tasks[name] for name in settings.keep_out},
        batch_size=settings.batch_size,
        seed=settings.seed,
        split_seed=settings.split_seed,
        learns=settings.trains,
        learn_from=learn_from,
        must_train=must_train,
    )
    data.setup()
    return data


def base_of(settings: RunSettings, wanted: Base | None) -> Pretrained:
    """The model to load, which must be `wanted` if an adapter was trained on that."""
    if not wanted:
        return locate(settings.model, settings.revision)
    base = locate(settings.model, settings.revision if settings.model == wanted.model else None)
    revision = wanted.revision
    # A plain PEFT folder may name a path on another machine. Then the user's word is all there is.
    if not revision and wanted.model and wanted.model != base.name:
        elsewhere = wanted.model.startswith(("/", ".")) and not Path(wanted.model).is_dir()
        revision = None if elsewhere else locate(wanted.model).revision
    if revision and revision != base.revision:
        raise UserError(
            f"The adapter was trained on {wanted}, not on {base.name} (revision {base.revision}). "
            "Leave --model out, or pass the model that it was trained on."
        )
    return base


def system_class(settings: RunSettings) -> type[System]:
    kind = ApiModel if settings.api else named_class(settings.module)
    if not (isinstance(kind, type) and issubclass(kind, System)):
        raise UserError(f"{settings.module} must be a subclass of lit_modules.system.System.")
    return kind


def _check_gpu(settings: RunSettings) -> None:
    if settings.needs_gpu and settings.device == "auto" and not torch.cuda.is_available():
        cause = "its build is for the CPU"
        if torch.version.cuda:
            cause = f"there is none, or the driver is too old for its CUDA {torch.version.cuda}"
        raise UserError(
            f"The profile '{settings.profile}' needs a GPU, and PyTorch sees none: {cause}. "
            "Mend that, choose --profile quick, or run on the CPU all the same with --set device=cpu."
        )


class Run:
    """Creating a run checks everything that can be checked without loading weights, and writes nothing."""

    def __init__(self, settings: RunSettings, out: str | Path | None = None, check: bool = True) -> None:
        self.settings = settings = settings.model_copy(update={"dtype": dtype_of(settings)})
        tune_memory()
        self.kind = system_class(settings)
        for name in settings.task:
            self.kind.check_format(settings.method, name, settings.tasks[name])
        if check and self.kind.needs_model and not Path(out or default_folder(settings), RESULTS).exists():
            _check_gpu(settings)
        self.data = load_data(settings, self.kind.learns_from)
        self.floors = [
            floor_class(floor, task.settings.format.kind)(floor, settings, {name: task})
            for name, task in self.data.tasks.items()
            for floor in task.settings.floors
        ]
        if any(task.settings.data_version > 1 for task in self.data.tasks.values()):
            self.floors = [floor for floor in self.floors if floor.applies()]
        if settings.module == FLOORS_ONLY and not self.floors:
            raise UserError("No floor applies to this data. Add training rows, or choose another method.")
        fingerprints = {name: task.fingerprint() for name, task in self.data.tasks.items()}
        self.brought = read_card(Path(settings.adapter)) if settings.adapter else None
        if self.brought and self.brought.seen:
            for task in self.data.tasks.values():
                task.leave_out_seen(seen.unpacked(self.brought.seen.values()))
        self.system = None if settings.module == FLOORS_ONLY else self._new_system(settings)
        self.step_seconds: dict[str, float] = {}
        """By task, what its summaries cost."""
        self._check_metrics()
        wanted = self.brought.base if self.brought else None
        self.base = base_of(settings, wanted) if self.system and self.system.needs_model else None
        inputs = {
            "model_revision": self.base.revision if self.base else None,
            "adapter_hash": weights_hash(Path(settings.adapter)) if settings.adapter else None,
            "data_fingerprint": fingerprints,
            "floor_fingerprint": {name: task.counted_fingerprint() for name, task in self.data.tasks.items()},
            "predictions_hash": digest_file(Path(settings.predictions)) if settings.predictions else None,
        }
        self.folder = RunFolder(Path(out) if out else default_folder(settings), settings, inputs)
        if check:
            self.folder.check()

    def _new_system(self, settings: SystemSettings) -> System:
        system = self.kind(settings.method, settings, self.data.tasks)
        system.check()
        for task in self.data.tasks.values():
            if any(FROM_PHOTO & fields for fields in wanted_fields(task).values()) and not task.catalogue.photos:
                raise no_photos(task, settings.method)
        return system

    def _check_metrics(self) -> None:
        for task in self.data.tasks.values():
            Measure(task.settings)
            trial = [
                (example.group, example.target, example.target)
                for example in task.test.take(range(min(8, len(task.test))))
            ]
            for name in task.settings.extra_metrics:
                ExtraMetric(name, task.format.labels).values(trial)

    def plan(self) -> Iterator[str]:
        for name, task in self.data.tasks.items():
            yield from account_lines(task.summary())
            yield f"{name}: {rows_line(task.summary())}"
        if self.system:
            settings = self.settings
            yield (self.system.plan() or f"Would run {settings.method} on {settings.model} in {settings.dtype}.")
        yield f"Device: {device_of(self.settings).type}"
        yield f"{'Already finished in' if self.folder.finished else 'Would write'} {self.folder.path}"

    def carry_out(self) -> Results:
        if self.settings.devices > 1 and not self.folder.finished:
            launch(self.settings, self.folder.path)
        else:
            self.work()
        return Results(self.folder.path)

    def work(self) -> None:
        """This process's part. The first process alone writes."""
        if world.from_first(lambda: self.folder.finished):
            note(f"This run is already finished: {self.folder.path}")
            return
        with world.first_then_others():
            self._describe_items()
        for system in filter(None, (self.system, *self.floors)):
            self._prepare(system)
        if isinstance(self.system, Learner) and self.settings.adapter:
            self.system.restore(Path(self.settings.adapter))
        with nullcontext() if world.rank() else self.folder.opened():
            if not world.from_first(lambda: self.folder.finished):
                self._settle_sizes()
                self._predict_and_score(*self._checkpoint())

    def _settle_sizes(self) -> dict[str, Any] | None:
        """A GPU's sizes follow its free memory. A resumed run keeps its first, since in bfloat16 they move rounding."""
        if not self.system:
            return None
        path, system = self.folder.progress / "sizes.json", self.system

        def settle() -> dict[str, Any]:
            write_checked(path, sizes := system.sizes(read_checked(path)))
            return sizes

        return system.sizes(world.from_first(settle))

    def _describe_items(self) -> None:
        with progress_bar() as bar:
            row = bar.add_task("Summarising", visible=False)
            steps = ItemSteps(
                self.settings, lambda done, total: bar.update(row, completed=done, total=total, visible=True)
            )
            for name, task in self.data.tasks.items() if self.system else ():
                self.step_seconds[name] = steps.describe(task, chain(task.train, task.validation, task.test))

    def _prepare(self, system: System) -> None:
        torch.manual_seed(self.settings.seed)  # A baseline's new head is drawn while it loads.
        system.prepare(self.base if system.needs_model else None)

    def _checkpoint(self) -> tuple[Card | None, str | None]:
        if self.settings.adapter:
            return self.brought, self.settings.adapter
        if not (self.settings.trains and isinstance(self.system, Learner)):
            return None, None
        if searching := bool(search_points(self.settings)):
            card = best_of_search(self.settings, lambda settings: self._train(self._afresh(settings)))
        else:
            card = self._train(self.system)
        if searching or (self.settings.strategy == "fsdp" and world.size() > 1):  # Prediction needs a whole replica.
            self._afresh(self.settings).restore(card.folder())
        return card, str(card.folder())

    def _afresh(self, settings: SystemSettings) -> Learner:
        self.system = self._new_system(settings)
        assert isinstance(self.system, Learner)
        gc.collect()  # Frees the model before.
        self._prepare(self.system)
        return self.system

    def _train(self, system: Learner) -> Card:
        return train_once(system, self.data, planned_cards(system, self.data, self.base))

    def _predict_and_score(self, card: Card | None, checkpoint: str | None) -> None:
        sizes = self._settle_sizes()  # Again, since a search or sharding ends with a new system.
        every = {
            (task, system.name): Predictions(system, self.data, task, self.folder.progress)
            for task in self.settings.task
            for system in filter(None, (self.system, *self.floors))
            if task in system.tasks
        }
        for predictions in every.values():
            predictions.make()
        if world.rank() == 0:
            write_outcome(self.folder, self.data, every, Fitted(card, checkpoint, self.step_seconds), sizes)
