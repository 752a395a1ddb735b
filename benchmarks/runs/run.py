"""One run: a method and the floors, on one task or a mix."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.config import FLOORS_ONLY
from benchmarks.console import note
from benchmarks.report.terminal import rows_line
from benchmarks.runs.fit import planned_card, train_once
from benchmarks.runs.folder import Results, RunFolder, default_folder
from benchmarks.runs.predict import Predictions
from benchmarks.scoring.extras import ExtraMetric
from benchmarks.scoring.metrics import Measure
from benchmarks.scoring.tally import tally
from benchmarks.settings import RunSettings
from datamodules.errors import UserError, unknown
from datamodules.module import ShopDataModule
from datamodules.task import named_class
from lit_modules.adapters.card import Base, Card, read_card, weights_hash
from lit_modules.baselines.api import ApiModel
from lit_modules.baselines.floors import FLOORS, Floor
from lit_modules.hardware import device_of, dtype_of, spare_memory
from lit_modules.learner import Learner
from lit_modules.pretrained import Pretrained, locate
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


class Run:
    """Creating a run checks everything that can be checked without loading weights, and writes nothing."""

    def __init__(self, settings: RunSettings, out: str | Path | None = None) -> None:
        self.settings = settings = settings.model_copy(update={"dtype": dtype_of(settings)})
        spare_memory()
        self.data = load_data(settings)
        self.floors = [self._floor(name, task) for task in settings.task for name in settings.tasks[task].floors]
        self.system: System | None = None
        if settings.module != FLOORS_ONLY:
            kind = ApiModel if settings.api else named_class(settings.module)
            self.system = kind(settings.method, settings, self.data.tasks)
        self._check_metrics()
        self.brought = read_card(Path(settings.adapter)) if settings.adapter else None
        wanted = self.brought.base if self.brought else None
        self.base = base_of(settings, wanted) if self.system and self.system.needs_model else None
        inputs = {
            "model_revision": self.base.revision if self.base else None,
            "adapter_hash": weights_hash(Path(settings.adapter)) if settings.adapter else None,
            "data_fingerprint": {name: task.fingerprint() for name, task in self.data.tasks.items()},
        }
        self.folder = RunFolder(Path(out) if out else default_folder(settings), settings, inputs)
        self.folder.check()

    def _floor(self, name: str, task: str) -> Floor:
        if name not in FLOORS:
            raise unknown("floor", name, FLOORS)
        return FLOORS[name](name, self.settings, {task: self.data.tasks[task]})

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
        if self.folder.finished:
            note(f"This run is already finished: {self.folder.path}")
            return Results(self.folder.path)
        torch.manual_seed(self.settings.seed)  # A baseline's new head is drawn while it loads.
        for system in filter(None, (self.system, *self.floors)):
            system.prepare(self.base if system.needs_model else None)
        if isinstance(self.system, Learner) and self.settings.adapter:
            self.system.restore(Path(self.settings.adapter))
        with self.folder.opened():
            if not self.folder.finished:
                self._predict_and_score(*self._checkpoint())
        return Results(self.folder.path)

    def _checkpoint(self) -> tuple[Card | None, str | None]:
        if self.settings.adapter:
            return self.brought, self.settings.adapter
        if not (self.settings.trains and isinstance(self.system, Learner) and self.base):
            return None, None
        card = train_once(self.system, self.data, planned_card(self.settings, self.data, self.base))
        return card, str(card.folder())

    def _predict_and_score(self, card: Card | None, checkpoint: str | None) -> None:
        every = {
            (task, system.name): Predictions(system, self.data, task, self.folder.progress)
            for task in self.settings.task
            for system in filter(None, (self.system, *self.floors))
            if task in system.tasks
        }
        for predictions in every.values():
            predictions.make()
        samples = self.folder.write_samples(
            sample for predictions in every.values() for sample in predictions.samples()
        )
        results = []
        for (task, name, decoding), counted in tally(samples, self.settings.tasks).items():
            predictions = every[task, name]
            floor = isinstance(predictions.system, Floor)
            trained = None if floor else card
            cost = {
                "fit_seconds": trained.fit_seconds if trained else 0.0,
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
        self.folder.finish(
            {
                "results": results,
                "versions": {name: version(name) for name in VERSIONS},
                "device": device_of(self.settings).type,
                "rows": {name: task.summary() for name, task in self.data.tasks.items()},
                "card": card.model_dump() if card else None,
            }
        )
