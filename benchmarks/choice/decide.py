"""The whole of `choose`: race on validation, decide, confirm once on test, and store the winner as a run."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.choice import field, steps
from benchmarks.choice.budget import BudgetedRace, seconds_in
from benchmarks.choice.calibration import calibration_error, fit_calibration
from benchmarks.choice.estimate import duration, estimates, in_words
from benchmarks.choice.race import changed
from benchmarks.choice.trials import Trial, best_of, cheapest_as_good, lead
from benchmarks.choice.words import sentences
from benchmarks.choice.worker import Worker
from benchmarks.config import Request, resolve
from benchmarks.report.terminal import price_per_thousand
from benchmarks.runs.folder import CHOICE, CONFIG, FORMAT, GALLERY, RESULTS, SAMPLES, Results, RunFolder
from benchmarks.scoring.tally import key_of
from benchmarks.settings import RunSettings
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_checked, write_json
from datamodules.hashing import digest

RACE = "race"
DECIDING_KEYS = (
    "prefer",
    "max_latency_ms",
    "max_cost",
    "prices",
    "predictions",
    "method",
    "limit",
    "api",
    "devices",
    "wandb",
)
"""They may change without a new race."""


def _folder(request: Request, settings: RunSettings, out: str | Path | None, force: bool) -> Path:
    key = digest([{key: value for key, value in layer.items() if key not in DECIDING_KEYS} for layer in request.layers])
    folder = Path(out or Path("runs", f"{settings.task[0]}-choice-{key[:10]}"))
    marker = folder / RACE / "request.json"
    ours = [folder / name for name in (CHOICE, RESULTS, SAMPLES, CONFIG, GALLERY, "report.html")]
    if force:
        if marker.exists():
            shutil.rmtree(folder / RACE)
        for path in ours:
            path.unlink(missing_ok=True)
    elif any(path.exists() for path in (folder / RACE, *ours)) and read_checked(marker) != {"key": key}:
        raise UserError(f"{folder} holds other work. Pass another folder to --out, or add --force to replace it.")
    write_checked(marker, {"key": key})
    return folder


def checked(request: Request) -> RunSettings:
    """Gives the settings of the floors, which stand for what all contenders share."""
    if request.chosen("adapter"):
        raise UserError("`choose` trains its own contenders, and takes no --adapter. Use `run` and `compare` for one.")
    settings = resolve(changed(field.local(request), method="floors"))
    if len(settings.task) > 1:
        raise UserError("`choose` takes one task. Run it once for each.")
    prices = settings.prices
    if settings.max_cost and None in (prices.million_prompt_tokens, prices.million_output_tokens):
        raise UserError("max_cost needs prices.million_prompt_tokens and prices.million_output_tokens. Set both.")
    return settings


def _compared(trial: Trial, other: Trial) -> dict[str, Any]:
    found = lead(trial, other)
    verdict = "better" if found.is_ahead else "worse" if found.is_behind else "cannot tell"
    return {"name": other.name, **found._asdict(), "verdict": verdict}


def _eligible(race: BudgetedRace, settings: RunSettings) -> list[Trial]:
    """A floor is within any limit on latency."""
    if not (most := settings.max_latency_ms):
        return race.finalists
    eligible = []
    for name, (*_, trial) in race.curves.items():
        latency = None if trial.result["floor"] else race.latency(trial)
        if trial.result["floor"] or (latency and latency["p95"] <= most):
            eligible.append(trial)
        else:
            race.stopped[name] = f"One row is not known to take it at most {most:g} ms at p95."
    return eligible


def _on_test(race: BudgetedRace, request: Request, name: str) -> Results:
    return race.run_whole(request, f"test-{name}-{digest(request.flags)[:10]}")[0]


def _store_winner(tested: Trial, folder: Path) -> None:
    """Copies its run with the one decoding that `predict` gives. A floor that won is the system."""
    run = tested.run
    key = key_of(tested.result)
    won = {**tested.result, "floor": False, "decoding": None}
    floors = [row for row in run["results"] if row["floor"] and key_of(row) != key]
    kept = {key, *map(key_of, floors)}
    (folder / RESULTS).unlink(missing_ok=True)
    for name in (CONFIG, GALLERY):
        if (run.folder / name).exists():
            shutil.copyfile(run.folder / name, folder / name)
    stored = RunFolder(folder, run.settings, {})
    samples: Any = ({**sample, "decoding": None} for sample in run.samples() if key_of(sample) in kept)
    for _ in stored.write_samples(samples):
        pass
    stored.finish({**run, "results": [won, *floors]})


def _rival(race: BudgetedRace, winner: Trial, tested: Trial) -> dict[str, Any] | None:
    """It is the floor that did best on validation, so the test set chooses nothing here either."""
    floors = {row["system"]: row for row in tested.run["results"] if row["floor"] and row is not tested.result}
    simple = [trial for trial in race.finalists if trial.result["system"] in floors and trial is not winner]
    if not simple:
        return None
    return _compared(tested, Trial(tested.run, floors[best_of(simple).result["system"]], tested.request))


def _learning_curve(race: BudgetedRace, winner: Trial) -> dict[str, Any] | None:
    """A blend or a cascade has that of its best member."""
    learner = best_of(list(winner.members) or [winner])
    curve = next(curve for curve in race.curves.values() if curve[-1].run.folder == learner.run.folder)
    if len(curve) < 2:
        return None
    return {"from": curve[-2].rows, "to": learner.rows, "available": race.available, **_compared(learner, curve[-2])}


def _confirmed(race: BudgetedRace, asked: Request, present: Request | None) -> tuple[dict[str, Any], list[Trial]]:
    settings = race.settings
    eligible = _eligible(race, settings)
    best = best_of(eligible)
    winner = best if settings.prefer == "score" else cheapest_as_good(eligible)
    limit = race.test_limit(winner)
    if wanted := asked.chosen("limit"):  # It may outlast the time, and never the money.
        is_capped = winner.is_served and settings.max_cost and limit != "all"
        limit = limit if is_capped and (wanted == "all" or int(wanted) > int(limit)) else wanted
    flags = {key: value for key, value in winner.request.flags.items() if key not in ("floors", "test_on")}
    if "floors" in asked.flags:
        flags["floors"] = asked.flags["floors"]
    request = replace(winner.request, flags=flags | {"limit": limit})
    run = _on_test(race, request, winner.result["system"])
    row = [row for row in run["results"] if row["system"] == winner.result["system"]][-1]
    tested = [Trial(run, row, request, members=winner.members)]
    if present:
        tested.append(Trial.of_method(_on_test(race, changed(present, limit=limit), "present"), present))
    calibration = None if winner.result["floor"] else fit_calibration(winner.answers.values())
    if calibration:
        calibration["test_error"] = calibration_error(calibration, tested[0].answers.values())
    price = price_per_thousand(row, winner.is_served, settings.prices)
    choice = {
        "winner": winner.name,
        "best": best.name,
        "metric": winner.metric,
        "test": tested[0].score,
        "test_rows": row["n"],
        "rival": _rival(race, winner, tested[0]),
        "present": _compared(*tested) if present else None,
        "device": "server" if winner.is_served else run["device"].upper().replace("CUDA", "GPU"),
        "cost": {
            "seconds_per_million_rows": tested[0].seconds_per_row * 1e6,
            "price_per_million_rows": None if price is None else price * 1000,
            "latency_ms": None if winner.result["floor"] else race.latency(tested[0]),
        },
        "learning_curve": _learning_curve(race, winner),
        "calibration": calibration,
        "trials": [_described(trial) for curve in race.curves.values() for trial in curve],
        "stopped": race.stopped,
    }
    return choice, tested


def _described(trial: Trial) -> dict[str, Any]:
    return {
        "system": trial.name,
        "train_rows": trial.rows,
        "validation_rows": trial.result["n"],
        "score": trial.score,
        "merit": trial.run.merit(trial.result),
        "fit_seconds": trial.result["cost"]["fit_seconds"],
        "seconds_per_million_rows": trial.seconds_per_row * 1e6,
    }


@contextmanager
def _workers(request: Request, settings: RunSettings) -> Iterator[list[Worker]]:
    """Gives a worker for each device. Only a worker imports torch, so the first one counts them."""
    asked = (
        request.chosen("devices")
        and resolve(changed(field.without(request, "api", "predictions"), method="floors")).devices
    )
    with ExitStack() as stack:
        first = stack.enter_context(closing(Worker()))
        variables = first.call(steps.devices, settings, asked)
        if len(variables) == 1:
            yield [first]
        else:
            first.close()
            yield [stack.enter_context(closing(Worker(each))) for each in variables]


def choose_system(request: Request, budget: str, out: str | Path | None, force: bool) -> tuple[Results, list[Results]]:
    """Gives the winner's run, and the present system's if there is one."""
    start = time.monotonic()
    seconds = seconds_in(budget)
    settings = checked(request)
    contenders = list(field.contenders(request, settings))
    folder = _folder(request, settings, out, force)
    present = None
    if predictions := request.chosen("predictions"):
        present = changed(field.local(request), method="predictions", predictions=predictions, floors=[])
    with _workers(request, settings) as workers:
        race = BudgetedRace(settings, folder / RACE, workers, start + seconds)
        if present:  # A fault in the file must not cost a whole race.
            race.plan(workers[0], changed(present, limit=request.chosen("limit") or "all"), "unused")
        race.run_floors(field.floors(request, settings))
        race.run(contenders, len(workers))
        if race.left > 0 and sum(not trial.result["floor"] for trial in race.finalists) > 1:
            combined = workers[0].call(steps.combine, race.finalists, race.folder)
            race.curves |= {trial.result["system"]: [trial] for trial in combined}
        choice, tested = _confirmed(race, request, present)
    _store_winner(tested[0], folder)
    choice |= {"budget_seconds": seconds, "seconds": time.monotonic() - start, "words": list(sentences(choice))}
    write_json(folder / CHOICE, {"format": FORMAT, **choice})
    return Results(folder), [trial.run for trial in tested[1:]]


def plan_lines(request: Request, budget: str) -> Iterator[str]:
    """Says what each contender would take on all the training rows."""
    seconds = seconds_in(budget)
    settings = checked(request)
    contenders = list(field.contenders(request, settings))
    size = request.chosen("train_size") or "all"
    runs = [resolve(changed(contender.request, train_size=size)) for contender in contenders]
    with closing(Worker()) as worker:
        plan = worker.call(steps.plan, field.floors(request, settings), Path("runs", "unused"))
    yield f"{plan.available:,} training rows and {plan.test_rows:,} test rows. On all of the first, these would take:"
    total = 0.0
    for contender, estimate in zip(contenders, estimates(runs), strict=True):
        total += 0 if isinstance(estimate, str) else estimate
        yield f"  {contender.name}: {in_words(estimate)}"
    yield f"That is {in_words(total)}, and the race would stop after {duration(seconds)} at most."
