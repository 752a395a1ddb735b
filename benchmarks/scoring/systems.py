"""Runs and studies, read as labelled systems that can stand in one table."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from benchmarks.layers import Layer, flattened, validated
from benchmarks.runs.folder import STUDY_INDEX, Results
from benchmarks.scoring.measure import Measure
from benchmarks.scoring.metrics import NAMES
from benchmarks.scoring.statistics import estimates
from benchmarks.scoring.tally import Key, Tally, key_of, tally
from datamodules.errors import UserError, first_line
from datamodules.samples import Estimate, Result
from datamodules.section import Use
from datamodules.settings import QUERY_METRICS, TaskSettings

QUESTION_KEYS = TaskSettings.keys_for(Use.QUESTION)


class Labelled(NamedTuple):
    label: str
    run: Results
    study: str | None = None


@dataclass(eq=False)
class Entry:
    """One system on one task under one decoding. A study's seeds are pooled into one entry."""

    label: str
    runs: list[Results] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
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
    def counts(self) -> csr_array:
        return sum(counted.counts for counted in self.tallies) / len(self.tallies)

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        stored = self.results[0]["metrics"] if len(self.results) == 1 else {}
        extras = {name: estimate for name, estimate in stored.items() if name not in {*NAMES, *self.measure.names}}
        return estimates(self.counts, self.measure.values, self.measure.bounds) | extras

    @property
    def headline(self) -> Estimate:
        return self.metrics[self.measure.headline]

    @property
    def merit(self) -> float:
        """The headline, with the sign that makes more of it better."""
        return self.measure.sign * self.headline["value"]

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


def series_names(runs: Sequence[Results], varying: str | None = None) -> list[str]:
    """Names each run by its method and what tells it from the others, apart from the setting `varying`."""
    described = [(_kind(run), _questions(run), _traits(run)) for run in runs]
    names = []
    for kind, questions, traits in described:
        rivals = [others for their_kind, theirs, others in described if their_kind == kind and questions & theirs]
        shown = [key for key, value in traits.items() if any(rival.get(key, value) != value for rival in rivals)]
        names.append(" ".join([kind, *(f"{key}={traits[key]}" for key in shown if key != varying)][:4]))
    return names


def _labelled(runs: list[Results], taken: set[str]) -> list[Labelled]:
    """Runs that would get one name also get their folder's."""
    labels = series_names(runs)
    uses = Counter((label, task) for label, run in zip(labels, runs, strict=True) for task in _questions(run))
    result = []
    for label, run in zip(labels, runs, strict=True):
        if label in taken or any(uses[label, task] > 1 for task in _questions(run)):
            namesakes = sum(other.folder.name == run.folder.name for other in runs)
            label = f"{label} ({run.folder if namesakes > 1 else run.folder.name})"
        result.append(Labelled(label, run))
    return result


def question_settings(run: Results, task: str) -> dict[str, Any]:
    """Gives the settings that decide which kind of question the run's task asks."""
    settings = run.settings.tasks[task]
    return settings.values_for(Use.QUESTION, run.settings.conditions([settings]))


def _questions(run: Results) -> set[tuple[str, str]]:
    return {(task, json.dumps(question_settings(run, task))) for task in run.settings.task}


def _kind(run: Results) -> str:
    card = run["card"] or {}
    if card.get("merge"):
        return f"{card['merge']['method']} of {'+'.join(card['prompts']) or 'adapters'}"
    return "mixed " * (len(card.get("prompts", ())) > 1) + run.settings.method


def _traits(run: Results) -> dict[str, Any]:
    identity = run.settings.identity()
    task = identity.pop("tasks")[run.settings.task[0]]
    traits = {
        key: "+".join(value) if key in ("stages", "fusion.modalities") else value
        for key, value in flattened(identity | task).items()
        if key in ("stages", "fusion.modalities") or not isinstance(value, list)
    }
    short = {
        key: Path(value).name if key in ("model", "adapter", "data", "predictions") and value else value
        for key, value in traits.items()
    }
    return {
        key: value for key, value in short.items() if len(str(value)) <= 60 and key not in ("revision", *QUESTION_KEYS)
    }


def _table_names(runs: Sequence[Labelled]) -> dict[tuple[Path, str], str]:
    """By run and task. A task whose runs ask different kinds of question gets a table for each kind."""
    kinds = {(run.folder, task): question_settings(run, task) for _, run, _ in runs for task in run.settings.task}
    names = {}
    for (folder, task), asked in kinds.items():
        rivals = [theirs for (_, other), theirs in kinds.items() if other == task]
        differing = [
            f"{key}={value}" for key, value in asked.items() if any(theirs.get(key) != value for theirs in rivals)
        ]
        names[folder, task] = " ".join([task, *differing])
    return names


def tallied(run: Results, changes: Callable[[Results, str], Layer], keys: set[Key] | None = None) -> dict[Key, Tally]:
    """`changes` gives other metrics for a task. Extra ones are code, so a folder's own are not run again."""
    tasks = {}
    for name in run.settings.task:
        asked = changes(run, name)
        tasks[name] = validated(TaskSettings, run.settings.tasks[name].model_dump() | {"extra_metrics": []} | asked)
        if (
            tasks[name].format.kind == "label"
            and QUERY_METRICS & set(asked.get("metrics", ()))
            and not run.whole_groups(name)
        ):
            raise UserError(
                f"{run.folder} tested only some products of each query, which inflates ndcg@10. "
                "Run it with --limit all, or with ndcg@10 among its `metrics`."
            )
    samples = (sample for sample in run.samples() if keys is None or key_of(sample) in keys)
    return tally(samples, tasks, list(filter(run.whole_groups, tasks)))


def read_entries(runs: Sequence[Labelled], changes: Callable[[Results, str], Layer]) -> dict[str, list[Entry]]:
    """Gives each table's entries, with the floors last. Runs that were tested on different examples are refused."""
    tables: dict[str, dict[tuple[str, str | None], Entry]] = {}
    names = _table_names(runs)
    scored_floors = set()
    for label, run, _ in runs:
        results = {}
        for result in run["results"]:
            table_name = names[run.folder, result["task"]]
            scores = json.dumps([table_name, result["system"], result["metrics"]])
            # Runs mostly repeat one another's floors. A run of floors alone is paired by them.
            if not result["floor"] or scores not in scored_floors or not run.method_results:
                results[key_of(result)] = (table_name, result)
                scored_floors.add(scores)
        tallies = tallied(run, changes, set(results))
        for key, (table_name, result) in results.items():
            table = tables.setdefault(table_name, {})
            if table:
                _check_paired(next(iter(table.values())), run, tallies[key])
            name = f"{result['system']} (floor)" if result["floor"] else label
            entry = table.setdefault((name, result["decoding"]), Entry(name))
            if result["floor"] and entry.results:
                # With other training rows or seeds a floor differs, and its strongest form stands for it.
                rival = Entry(name, [run], [result], [tallies[key]])
                table[name, None] = max(entry, rival, key=lambda floor: (floor.merit, floor.runs[0].folder))
            else:
                entry.runs.append(run)
                entry.results.append(result)
                entry.tallies.append(tallies[key])
    return {name: sorted(table.values(), key=lambda entry: entry.floor) for name, table in tables.items()}


def _check_paired(entry: Entry, run: Results, counted: Tally) -> None:
    first = entry.tallies[0]
    both = f"{entry.runs[0].folder} and {run.folder}"
    if not first.pairs_with(counted):
        keys = ("data", "limit", "locale", "columns", "data_version")
        differing = [key for key in keys if getattr(first.settings, key) != getattr(counted.settings, key)]
        differing += ["split_seed"] * (entry.runs[0].settings.split_seed != run.settings.split_seed)
        cure = (
            f"Run them with the same {', '.join(differing)}."
            if differing
            else "Their data changed between the runs, or a checkpoint's training rows were left out. Run them again."
        )
        raise UserError(
            f"{both} were tested on different examples of {entry.task} ({first.n:,} and {counted.n:,} of them), "
            f"so they cannot be paired. {cure}"
        )
    if (first.measure.names, first.settings.format) != (counted.measure.names, counted.settings.format):
        raise UserError(f"{both} differ in the metrics or labels of {entry.task}. Use the same.")
