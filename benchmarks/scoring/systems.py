"""Runs and studies, read as labelled systems that can stand in one table."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.layers import flattened
from benchmarks.runs.folder import STUDY_INDEX, Results
from benchmarks.scoring.metrics import Measure
from benchmarks.scoring.statistics import Estimate, estimates
from benchmarks.scoring.tally import Key, Tally, key_of, tally
from benchmarks.settings import OPERATIONAL_KEYS
from datamodules.errors import UserError, first_line

QUESTION_KEYS = {"candidates", "negatives", "split", "seed_items", "test_on"}


class Labelled(NamedTuple):
    label: str
    run: Results
    study: str | None = None


@dataclass(eq=False)
class Entry:
    """One system on one task under one decoding. A study's seeds are pooled into one entry."""

    label: str
    runs: list[Results] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)

    @property
    def task(self) -> str:
        return self.results[0]["task"]

    @property
    def decoding(self) -> str | None:
        return self.results[0]["decoding"]

    @property
    def floor(self) -> bool:
        return self.results[0]["floor"]

    @property
    def measure(self) -> Measure:
        return self.tallies[0].measure

    @cached_property
    def counts(self) -> np.ndarray:
        return np.mean([counted.counts for counted in self.tallies], axis=0)

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        stored = self.results[0]["metrics"] if len(self.results) == 1 else {}
        return stored | estimates(self.counts, self.measure.values)

    @property
    def headline(self) -> Estimate:
        return self.metrics[self.measure.names[0]]

    def cost(self, name: str) -> float:
        return float(np.mean([result["cost"][name] for result in self.results]))


def read_runs(places: Sequence[Any]) -> list[Labelled]:
    """Each place is a run's folder, its `Results`, or a study's folder."""
    studies: list[Labelled] = []
    singles: dict[Path, Results] = {}
    for folder in dict.fromkeys(Path(getattr(place, "folder", place)).resolve() for place in places):
        if (folder / STUDY_INDEX).exists():
            studies += _read_study(folder)
        else:
            singles[folder] = Results(folder)
    if len({labelled.study for labelled in studies}) > 1:
        studies = [labelled._replace(label=f"{labelled.study}: {labelled.label}") for labelled in studies]
    return studies + _labelled(list(singles.values()), {labelled.label for labelled in studies})


def _read_study(folder: Path) -> list[Labelled]:
    try:
        index = json.loads((folder / STUDY_INDEX).read_bytes())
        cells = [(cell["label"], cell["run"]) for cell in index["cells"] if not cell["error"]]
        return [Labelled(label, Results(folder / run), index["study"]) for label, run in cells]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / STUDY_INDEX} is damaged ({first_line(error)}). Run the study again.") from error


def _labelled(runs: list[Results], taken: set[str]) -> list[Labelled]:
    """A run is named by its method, and then by what tells it from others of that name on its tasks."""
    kinds = [_kind(run) for run in runs]
    labels = []
    for run, kind in zip(runs, kinds, strict=True):
        rivals = [other for other, its in zip(runs, kinds, strict=True) if its == kind and _meet(run, other)]
        own, *theirs = (_traits(other) for other in (run, *rivals))
        shown = [
            f"{key}={value}" for key, value in own.items() if any(other.get(key, value) != value for other in theirs)
        ]
        labels.append(" ".join([kind, *dict.fromkeys(shown)][:4]))
    uses = Counter((label, task) for label, run in zip(labels, runs, strict=True) for task in _questions(run))
    result = []
    for label, run in zip(labels, runs, strict=True):
        if label in taken or any(uses[label, task] > 1 for task in _questions(run)):
            namesakes = sum(other.folder.name == run.folder.name for other in runs)
            label = f"{label} ({run.folder if namesakes > 1 else run.folder.name})"
        result.append(Labelled(label, run))
    return result


def _meet(run: Results, other: Results) -> bool:
    return bool(_questions(run) & _questions(other))


def _questions(run: Results) -> set[tuple[str, str]]:
    return {(task, run.settings.tasks[task].model_dump_json(include=QUESTION_KEYS)) for task in run.settings.task}


def _kind(run: Results) -> str:
    card = run["card"] or {}
    if card.get("merge"):
        return f"{card['merge']['method']} of {'+'.join(card['prompts']) or 'adapters'}"
    return "mixed " * (len(card.get("prompts", ())) > 1) + run.settings.method


def _traits(run: Results) -> dict[str, Any]:
    identity = run.settings.model_dump(mode="json", exclude=OPERATIONAL_KEYS)
    own = identity.pop("tasks")[run.settings.task[0]]
    traits = {
        key: "+".join(value) if key in ("stages", "fusion.modalities") else value
        for key, value in flattened(identity | own).items()
        if key in ("stages", "fusion.modalities") or not isinstance(value, list)
    }
    short = {
        key: Path(value).name if key in ("model", "adapter", "data") and value else value
        for key, value in traits.items()
    }
    return {
        key: value for key, value in short.items() if len(str(value)) <= 60 and key not in ("revision", *QUESTION_KEYS)
    }


def _table_names(runs: Sequence[Labelled]) -> dict[tuple[Path, str], str]:
    """By run and task. A task whose runs ask different kinds of question gets a table for each kind."""
    kinds = {
        (run.folder, task): run.settings.tasks[task].model_dump(include=QUESTION_KEYS)
        for _, run, _ in runs
        for task in run.settings.task
    }
    names = {}
    for (folder, task), own in kinds.items():
        rivals = [theirs for (_, other), theirs in kinds.items() if other == task]
        differing = [f"{key}={value}" for key, value in own.items() if any(theirs[key] != value for theirs in rivals)]
        names[folder, task] = " ".join([task, *differing])
    return names


def read_entries(runs: Sequence[Labelled]) -> dict[str, list[Entry]]:
    """By table, with the floors last. Runs that were tested on different examples are refused."""
    tables: dict[str, dict[tuple[str, str | None], Entry]] = {}
    names = _table_names(runs)
    floors: set[tuple[str, Key]] = set()
    for label, run, _ in runs:
        results = {(names[run.folder, result["task"]], key_of(result)): result for result in run["results"]}
        # Every run repeats the floors, and scoring them once is enough. A run of floors alone is paired by them.
        if not all(result["floor"] for result in results.values()):
            results = {place: result for place, result in results.items() if place not in floors}
        floors |= {place for place, result in results.items() if result["floor"]}
        wanted = {key for _, key in results}
        tasks = {name: task.model_copy(update={"extra_metrics": []}) for name, task in run.settings.tasks.items()}
        tallies = tally((sample for sample in run.samples() if key_of(sample) in wanted), tasks)
        for (table_name, key), result in results.items():
            table, counted = tables.setdefault(table_name, {}), tallies[key]
            if table:
                _check_paired(next(iter(table.values())), run, counted)
            name = f"{result['system']} (floor)" if result["floor"] else label
            entry = table.setdefault((name, result["decoding"]), Entry(name))
            if not (result["floor"] and entry.results):
                entry.runs.append(run)
                entry.results.append(result)
                entry.tallies.append(counted)
    return {name: sorted(table.values(), key=lambda entry: entry.floor) for name, table in tables.items()}


def _check_paired(entry: Entry, run: Results, counted: Tally) -> None:
    first, both = entry.tallies[0], f"{entry.runs[0].folder} and {run.folder}"
    if first.examples != counted.examples:
        raise UserError(
            f"{both} were tested on different examples of {entry.task} ({first.n:,} and {counted.n:,} of them), "
            "so they cannot be paired. Run them with the same --data, --limit, locale and split_seed."
        )
    if (first.measure.names, first.settings.format) != (counted.measure.names, counted.settings.format):
        raise UserError(f"{both} differ in the metrics or labels of {entry.task}. Use the same.")
