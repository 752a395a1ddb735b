"""One run: a method and the floors, on one task or a mix."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.console import note, progress_bar
from benchmarks.report.terminal import account_lines, rows_line
from benchmarks.runs.assembly import base_of, check_gpu, check_metrics, load_data, new_floors, new_system, system_class
from benchmarks.runs.checkpoints import best_of_search, planned_cards, search_points, train_once
from benchmarks.runs.folder import RESULTS, Results, RunFolder, default_folder
from benchmarks.runs.launch import launch
from benchmarks.runs.outcome import Fitted, write_outcome
from benchmarks.runs.predict import Predictions
from benchmarks.runs.thresholds import choose_thresholds
from benchmarks.runs.watchers import Watchers
from benchmarks.scoring.measure import Measure
from benchmarks.settings import RunSettings
from datamodules import seen
from datamodules.classes import code_hash
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_checked
from datamodules.hashing import digest_files
from lit_modules import distributed
from lit_modules.adapters.card import Card, prompting_hash, read_card, weights_hash
from lit_modules.hardware import device_of, dtype_of
from lit_modules.system import System
from lit_modules.trainable import Trainable


class Run:
    """Creating a run checks everything that can be checked without loading weights, and writes nothing."""

    def __init__(
        self, settings: RunSettings, out: str | Path | None = None, check: bool = True, watchers: Watchers | None = None
    ) -> None:
        self.settings = settings = settings.model_copy(update={"dtype": dtype_of(settings)})
        self.watchers = watchers or Watchers()
        path = Path(out) if out else default_folder(settings)
        kind = system_class(settings)
        if check and not (path / RESULTS).exists():
            check_gpu(settings)
        self.data = load_data(settings, kind.learns_from)
        self.settings = settings = settings.model_copy(update=kind.open_settings(settings, self.data.tasks))
        self.floors = new_floors(settings, self.data)
        fingerprints = {name: task.fingerprint() for name, task in self.data.tasks.items()}
        self.given_card = read_card(Path(settings.adapter)) if settings.adapter else None
        if self.given_card and self.given_card.seen:
            for task in self.data.tasks.values():
                task.leave_out_seen(seen.unpacked(self.given_card.seen.values()))
        self.system = None if settings.kind == "floors" else new_system(settings, self.data)
        self.step_seconds: dict[str, float] = {}
        """By task, what its summaries cost."""
        check_metrics(self.data)
        self.base = None
        if settings.needs_model and not settings.served:
            self.base = base_of(settings, self.given_card.base if self.given_card else None)
        self.folder = RunFolder(path, settings, {"data_fingerprint": fingerprints, **self._inputs()})
        if check:
            self.folder.check()

    @property
    def systems(self) -> list[System]:
        return [system for system in (self.system, *self.floors) if system]

    def _inputs(self) -> dict[str, Any]:
        """Gives a fingerprint of everything that the settings only name."""
        tasks = self.data.tasks
        metrics = [metric for task in tasks.values() for metric in Measure(task.settings).metrics]
        code = {type(part).__name__: code_hash(type(part)) for part in (*self.systems, *metrics)}
        for name in (name for task in tasks.values() for name in task.settings.extra_metrics):
            code[name] = digest_files(filter(Path.is_file, [Path(name), *Path(name).glob("*.py")]))
        inputs = {
            "model_revision": self.base.revision if self.base else None,
            "adapter_hash": weights_hash(Path(self.settings.adapter)) if self.settings.adapter else None,
            "adapter_prompting": prompting_hash(Path(self.settings.adapter)) if self.settings.adapter else None,
            "floor_fingerprint": {name: task.counted_fingerprint() for name, task in tasks.items()},
            "validation_fingerprint": {name: task.validation.fingerprint() for name, task in tasks.items()},
            "code_hash": {name: value for name, value in code.items() if value},
            "floor_inputs": {f"{floor.task.name}/{floor.name}": floor.inputs() for floor in self.floors},
        }
        return inputs | (self.system.inputs() if self.system else {})

    def plan(self) -> Iterator[str]:
        for name, task in self.data.tasks.items():
            yield from account_lines(task.summary())
            yield f"{name}: {rows_line(task.summary())}"
        if self.system:
            model = f" on {self.settings.model} in {self.settings.dtype}" if self.settings.needs_model else ""
            yield self.system.plan() or f"Would run {self.settings.method}{model}."
        yield f"Device: {device_of(self.settings).type}"
        yield f"{'Already finished in' if self.folder.finished else 'Would write'} {self.folder.path}"

    def carry_out(self) -> Results:
        if self.settings.devices > 1 and not self.folder.finished:
            launch(self.settings, self.folder.path, self.watchers)
        else:
            self.work()
        return Results(self.folder.path)

    def load_method(self) -> None:
        """Runs the feature steps, and loads the method's model with any checkpoint that was given."""
        if not self.system:
            return
        with distributed.rank_zero_first(), progress_bar() as bar:
            row = bar.add_task("Summarising", visible=False)
            for name, task in self.data.tasks.items():
                self.step_seconds[name] = self.system.describe_items(
                    task,
                    chain(task.train, task.validation, task.test),
                    lambda done, total: bar.update(row, completed=done, total=total, visible=True),
                )
        self.system.load(self.base)
        if self.settings.adapter and isinstance(self.system, Trainable):
            self.system.load_weights(Path(self.settings.adapter))

    def work(self) -> None:
        """Does this process's part. The first process alone writes."""
        if distributed.broadcast(lambda: self.folder.finished):
            note(f"This run is already finished: {self.folder.path}")
            return
        self.load_method()
        for floor in self.floors:
            floor.load(None)
        with ExitStack() as stack:
            if not distributed.rank():
                stack.enter_context(self.folder.opened())
            if distributed.broadcast(lambda: self.folder.finished):
                return
            if self.watchers.wandb and self.system and not distributed.rank():
                from benchmarks.report.live import logged_live

                live = stack.enter_context(logged_live(self.watchers.wandb, self.folder))
                self.watchers = replace(self.watchers, loggers=[*self.watchers.loggers, *live])
            self._settle_sizes()
            self._predict_and_score(*self._checkpoint())

    def _settle_sizes(self) -> dict[str, Any] | None:
        """A GPU's sizes follow its free memory. A resumed run keeps its first, since in bfloat16 they move rounding."""
        if not (system := self.system):
            return None
        path = self.folder.progress / "sizes.json"

        def settle() -> dict[str, Any]:
            write_checked(path, sizes := system.sizes(read_checked(path)))
            return sizes

        return system.sizes(distributed.broadcast(settle))

    def _checkpoint(self) -> tuple[Card | None, str | None]:
        if self.settings.adapter:
            return self.given_card, self.settings.adapter
        if not self.settings.trains:
            return None, None
        if not isinstance(self.system, Trainable):
            raise UserError(f"'{self.settings.method}' has `learns: true`, and its class cannot learn. Leave that out.")
        if searching := bool(search_points(self.settings)):
            card = best_of_search(self.settings, lambda settings: self._train(self._afresh(settings)))
        else:
            card = self._train(self.system)
        sharded = self.settings.strategy == "fsdp" and distributed.world_size() > 1
        if searching or sharded:  # Prediction needs a whole replica with the chosen weights.
            self._afresh(self.settings).load_weights(card.folder())
        return card, str(card.folder())

    def _afresh(self, settings: RunSettings) -> Trainable:
        self.system = new_system(settings, self.data)
        assert isinstance(self.system, Trainable)
        gc.collect()  # This frees the model before.
        self.system.load(self.base)
        return self.system

    def _train(self, system: Trainable) -> Card:
        return train_once(system, self.data, planned_cards(system, self.data, self.base), self.watchers)

    def _predict_and_score(self, card: Card | None, checkpoint: str | None) -> None:
        sizes = self._settle_sizes()  # A search or sharding ends with a new system.
        if self.system:
            self.system.optimize_for_inference()
        for system in self.systems:
            choose_thresholds(system, self.data)
        every = [
            Predictions(system, self.data, task, self.folder.progress)
            for task in self.settings.task
            for system in self.systems
            if task in system.tasks
        ]
        for predictions in every:
            predictions.make(self.watchers if predictions.system is self.system else Watchers())
        if distributed.rank() == 0:
            write_outcome(self.folder, self.data, every, Fitted(card, checkpoint, self.step_seconds), sizes)
