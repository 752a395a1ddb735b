"""A blend and a cascade of a race's finalists. Both are fitted on the stored answers, so no model is loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize, nnls
from scipy.special import log_softmax

from benchmarks.choice.field import without
from benchmarks.choice.trials import Trial, best_of, margin, merit
from benchmarks.config import resolve
from benchmarks.runs.folder import Results, RunFolder
from benchmarks.runs.thresholds import threshold_of
from datamodules.examples import Example
from datamodules.formats import make_format
from datamodules.hashing import digest
from datamodules.samples import Sample
from lit_modules.answer import Answer
from lit_modules.ensembles import Rule, score_table

MODULE = "benchmarks.choice.ensemble:Ensemble"
MAX_MEMBERS = 3
MIN_SHARE = 0.05
"""A member with less of a blend's weight is not worth its cost."""
MIN_ROWS = 100
PASSED_SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)


def _stored(trial: Trial, examples: Sequence[Example]) -> list[Answer]:
    return [trial.answers[example.id] for example in examples]


def _shared(members: Sequence[Trial]) -> list[Example]:
    """Gives the examples that all have answered."""
    answers = members[0].answers
    return [answers[id_].example for id_ in answers if all(id_ in member.answers for member in members)]


def _side_by_side(members: Sequence[Trial]) -> list[tuple[Answer, ...]]:
    """Gives each member's answer, for the examples that all have answered."""
    examples = _shared(members)
    return list(zip(*(_stored(member, examples) for member in members), strict=True))


def _is_graded(trial: Trial) -> bool:
    return trial.run.settings.tasks[trial.result["task"]].format.kind == "grade"


def _weights(members: Sequence[Trial]) -> list[float]:
    """Minimises the log loss, which also calibrates the sum, or for grades the squared error."""
    rows = _side_by_side(members)
    if _is_graded(members[0]):
        grades = np.array([[answer.prediction for answer in row] for row in rows])
        return nnls(grades, np.array([row[0].example.target for row in rows]))[0].tolist()
    by_width: dict[int, list[np.ndarray]] = {}
    for row in (row for row in rows if all(answer.scores for answer in row)):
        options, table = score_table([answer.scores or {} for answer in row])
        if row[0].example.target in options:
            by_width.setdefault(len(options), []).append(np.roll(table, -options.index(row[0].example.target), 1))
    tables = list(map(np.stack, by_width.values()))

    def loss(weights: np.ndarray) -> float:
        return -sum(log_softmax(weights @ table, axis=1)[:, 0].sum() for table in tables) / len(rows)

    return minimize(loss, np.ones(len(members)) / len(members), bounds=[(1e-3, 100)] * len(members)).x.tolist()


def _samples(name: str, members: Sequence[Trial], rule: Rule) -> tuple[list[Sample], float | None]:
    """Gives the answers to the rows that all members have answered, and a blend's threshold."""
    answers = rule.answer([partial(_stored, member) for member in members], _shared(members))
    task = members[0].run.settings.tasks[members[0].result["task"]]
    threshold = None
    if task.format.positive and rule.unsure_below is None:
        labels: Any = make_format(task)
        threshold = threshold_of(labels, [answer.sample(name) for answer in answers])
        answers = [replace(one, prediction=labels.decided(one.prediction, one.scores, threshold)) for one in answers]
    return [answer.sample(name) for answer in answers], threshold


def _trial(name: str, members: Sequence[Trial], rule: Rule, shares: Sequence[float], parent: Path) -> Trial:
    """Stores the combination as a run on validation. Each member answers its share of the rows."""
    samples, threshold = _samples(name, members, rule)
    combination = {
        "members": [str(member.run.folder) for member in members],
        "member_weights": list(rule.weights),
        "unsure_below": rule.unsure_below,
        "log_odds": threshold,
    }
    flags = without(members[0].request, "api", "model").flags
    request = replace(
        members[0].request, cell={"methods": {name: {"module": MODULE}}}, flags=flags | combination | {"method": name}
    )
    folder = RunFolder(parent / f"{name}-{digest(combination)[:10]}", resolve(request), {})
    if not folder.finished:
        counted = members[0].tally_of(samples)
        seconds = float(np.dot(shares, [member.seconds_per_row for member in members])) * len(samples)
        cost = {
            "fit_seconds": sum(member.result["cost"]["fit_seconds"] for member in members),
            "predict_seconds": seconds,
            "prompt_tokens": counted.sums["prompt_tokens"],
            "output_tokens": counted.sums["output_tokens"],
            "peak_memory_mb": max(member.result["cost"]["peak_memory_mb"] for member in members),
        }
        head = {key: value for key, value in members[0].result.items() if key in ("task", "data", "floor")}
        row = {**head, "system": name, "decoding": None, "checkpoint": None, **counted.scores(), "cost": cost}
        with folder.opened():
            list(folder.write_samples(samples))
            folder.finish({**members[0].run, "card": None, "results": [{**row, "threshold": threshold}]})
    run = Results(folder.path)
    loading = sum(member.loading_seconds for member in members)
    cost = run["results"][0]["cost"]
    return Trial(run, run["results"][0], request, loading + cost["fit_seconds"] + cost["predict_seconds"], members)


def _blend(scorers: list[Trial], parent: Path) -> Trial | None:
    most = max(len(trial.answers) for trial in scorers)
    left = [trial for trial in scorers if len(trial.answers) == most]
    members: list[Trial] = []
    while left and len(members) < MAX_MEMBERS:
        left.remove(best := best_of(left))
        if not members or _candidates_agree(best, members[0]):
            members.append(best)
    while len(members) > 1:
        weights = _weights(members)
        if min(weights) > MIN_SHARE * sum(weights):
            return _trial("blend", members, Rule(weights), [1] * len(members), parent)
        del members[int(np.argmin(weights))]
    return None


def _cascade(scorers: list[Trial], dear: Trial, parent: Path) -> Trial | None:
    """The best of the cheaper systems passes on the share of its rows that scores best, which is half at most."""
    cheaper = [trial for trial in scorers if trial.cost < dear.cost and _candidates_agree(trial, dear)]
    if not cheaper or _is_graded(dear):
        return None
    members = [best_of(cheaper), dear]
    weights = [_weights([member])[0] for member in members]
    confidence = np.array([answer.confidence or 0 for answer in _stored(members[0], _shared(members))])
    rules = [Rule(weights, float(cut)) for cut in np.quantile(confidence, PASSED_SHARES)]
    rule = max(rules, key=lambda rule: merit(dear.tally_of(_samples("cascade", members, rule)[0])))
    trial = _trial("cascade", members, rule, [1, float(np.mean(confidence < rule.unsure_below))], parent)
    return trial if margin(trial, members[0]) > 0 else None


def _candidates_agree(first: Trial, second: Trial) -> bool:
    pairs = _side_by_side([first, second])
    return all(
        one.example.fields.get("candidate_ids") == other.example.fields.get("candidate_ids") for one, other in pairs
    )


def _has_scores(trial: Trial) -> bool:
    answers = trial.answers.values()
    if _is_graded(trial):
        return all(answer.valid and not answer.scores for answer in answers)
    return all(answer.confidence is not None for answer in answers)


def combinations(finalists: Sequence[Trial], parent: Path) -> Iterator[Trial]:
    methods = [trial for trial in finalists if not trial.result["floor"] and len(trial.answers) >= MIN_ROWS]
    if scorers := [trial for trial in methods if _has_scores(trial) and not trial.is_served]:
        yield from filter(None, [_blend(scorers, parent), _cascade(scorers, best_of(methods), parent)])
