"""One run: a method and the floors, on one task or a mix."""

import gc
import os
from collections.abc import Iterator
from contextlib import nullcontext
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from benchmarks.config import FLOORS_ONLY
from benchmarks.console import note, progress_bar
from benchmarks.report.terminal import rows_line
from benchmarks.runs.checkpoints import best_of_search, planned_cards, search_points, train_once
from benchmarks.runs.folder import Results, RunFolder, default_folder
from benchmarks.runs.gallery import gallery
from benchmarks.runs.launch import launch
from benchmarks.runs.predict import Predictions
from benchmarks.scoring.extras import ExtraMetric
from benchmarks.scoring.metrics import Measure
from benchmarks.scoring.tally import tally
from benchmarks.settings import RunSettings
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
from lit_modules.baselines.floors import Floor
from lit_modules.features.summaries import ItemSteps, no_photos, wanted_fields
from lit_modules.hardware import device_of, dtype_of, spare_memory
from lit_modules.learner import Learner
from lit_modules.pretrained import Pretrained, locate
from lit_modules.settings import SystemSettings
from lit_modules.system import System

VERSIONS = ("aislebench", "torch", "lightning", "transformers", "peft")


def load_data(settings: RunSettings, learn_from: str = "train") -> ShopDataModule:
    data = ShopDataModule(
        {name: settings.tasks[name] for name in settings.task},
        keep_out={name: settings.tasks[name] for name in settings.keep_out},
        batch_size=settings.batch_size,
        seed=settings.seed,
        split_seed=settings.split_seed,
        learns=settings.trains,
        learn_from=learn_from,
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


def run_here(settings: RunSettings, out: str | Path | None) -> Results | None:
    """Only the first process of the first node gets the results."""
    if world.was_launched():
        return run_as_one_of_several(settings, out)
    if settings.num_nodes > 1:  # Every node must join, even if the run turns out to be finished.
        folder = Path(out) if out else default_folder(settings.model_copy(update={"dtype": dtype_of(settings)}))
        launch(settings, folder)
        return Results(folder) if os.environ["NODE_RANK"] == "0" else None
    return Run(settings, out).carry_out()


def run_as_one_of_several(settings: RunSettings, out: str | Path | None) -> Results | None:
    with world.joined(settings):
        with world.first_then_others():
            run = Run(settings, out, check=world.rank() == 0)
        if run.folder.inputs != world.from_first(lambda: run.folder.inputs):
            raise UserError("The nodes see different data or models. Give them the same files.")
        run.work()
        return None if world.rank() else Results(run.folder.path)


class Run:
    """Creating a run checks everything that can be checked without loading weights, and writes nothing."""

    def __init__(self, settings: RunSettings, out: str | Path | None = None, check: bool = True) -> None:
        self.settings = settings = settings.model_copy(update={"dtype": dtype_of(settings)})
        spare_memory()
        self.kind = system_class(settings)
        for name in settings.task:
            self.kind.check_format(settings.method, name, settings.tasks[name])
        self.data = load_data(settings, self.kind.learns_from)
        self.floors = [
            floor_class(floor, task.settings.format.kind)(floor, settings, {name: task})
            for name, task in self.data.tasks.items()
            for floor in task.settings.floors
        ]
        self.system = None if settings.module == FLOORS_ONLY else self._new_system(settings)
        self.step_seconds: dict[str, float] = {}
        """By task, what its summaries cost."""
        self._check_metrics()
        self.brought = read_card(Path(settings.adapter)) if settings.adapter else None
        wanted = self.brought.base if self.brought else None
        self.base = base_of(settings, wanted) if self.system and self.system.needs_model else None
        inputs = {
            "model_revision": self.base.revision if self.base else None,
            "adapter_hash": weights_hash(Path(settings.adapter)) if settings.adapter else None,
            "data_fingerprint": {name: task.fingerprint() for name, task in self.data.tasks.items()},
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
            yield f"{name}: {rows_line(task.summary())}"
        if self.system:
            settings = self.settings
            yield (self.system.plan() or f"Would run {settings.method} on {settings.model} in {settings.dtype}.")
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
        if world.rank():
            return
        samples = self.folder.write_samples(
            sample for predictions in every.values() for sample in predictions.samples()
        )
        results = []
        for (task, name, decoding), counted in tally(samples, self.settings.tasks).items():
            predictions = every[task, name]
            floor = isinstance(predictions.system, Floor)
            trained = None if floor else card
            cost = {
                "fit_seconds": (trained.fit_seconds if trained else 0.0) + (0 if floor else self.step_seconds[task]),
                "predict_seconds": predictions.cost["predict_seconds"],
                "prompt_tokens": counted.sums["prompt_tokens"],
                "output_tokens": counted.sums["output_tokens"],
                "peak_memory_mb": max(
                    predictions.cost["peak_memory_mb"],
                    trained.peak_memory_mb if trained and self.settings.trains else 0,
                ),
            }
            head = {
                "task": task,
                "data": self.settings.tasks[task].data,
                "system": name,
                "decoding": decoding,
            }
            results.append(
                {
                    **head,
                    "floor": floor,
                    "checkpoint": None if floor else checkpoint,
                    **counted.scores(),
                    "cost": cost,
                }
            )
        if questions := {name: gallery(task) for name, task in self.data.tasks.items() if task.has_items}:
            self.folder.write_gallery(questions)
        self.folder.finish(
            {
                "results": results,
                "versions": {name: version(name) for name in VERSIONS},
                "device": device_of(self.settings).type,
                "processes": world.size(),
                "engine": sizes,
                "rows": {name: task.summary() for name, task in self.data.tasks.items()},
                "card": card.model_dump() if card else None,
            }
        )
