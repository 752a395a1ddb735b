"""The whole of `choose`: race on validation, decide, confirm once on test, and store the winner as a run."""

import shutil
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.choice.calibration import calibration_error, fit_calibration
from benchmarks.choice.race import REPORT_SECONDS, Race, changed, seconds_in
from benchmarks.choice.trials import Trial, best_of, cheapest_as_good, lead
from benchmarks.choice.words import sentences
from benchmarks.choice.worker import Worker
from benchmarks.config import Request, names, resolve
from benchmarks.layers import built_in
from benchmarks.report.terminal import price_per_thousand
from benchmarks.runs.folder import CHOICE, CONFIG, FORMAT, GALLERY, RESULTS, SAMPLES, Results, RunFolder
from benchmarks.scoring.tally import key_of
from benchmarks.settings import RunSettings
from datamodules.errors import UserError
from datamodules.files.cache import read_checked, write_checked, write_json
from datamodules.hashing import digest

RACE = "race"
DECIDING_KEYS = ("prefer", "max_latency_ms", "prices", "predictions", "method", "limit")
"""They may change without a new race."""
MIN_TEST_ROWS = 200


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


def _checked(request: Request) -> RunSettings:
    if request.chosen("api") or request.chosen("adapter") or request.chosen("wandb"):
        raise UserError("`choose` races local methods, and takes no --api, --adapter or --wandb. Use `run` for those.")
    flags = {key: value for key, value in request.flags.items() if key != "predictions"}
    settings = resolve(replace(request, flags=flags | {"method": "floors"}))
    if len(settings.task) > 1:
        raise UserError("`choose` takes one task. Run it once for each.")
    for method in names(request.chosen("method")):
        request.method(method)
    return settings


def _compared(trial: Trial, other: Trial) -> dict[str, Any]:
    found = lead(trial, other)
    verdict = "better" if found.is_ahead else "worse" if found.is_behind else "cannot tell"
    return {"name": other.name, **found._asdict(), "verdict": verdict}


def _eligible(race: Race, settings: RunSettings) -> list[Trial]:
    """A floor is within any limit on latency."""
    if not (most := settings.max_latency_ms):
        return race.finalists
    eligible = []
    for trial in race.finalists:
        if trial.result["floor"] or (race.latency(trial) or {"p95": 0})["p95"] <= most:
            eligible.append(trial)
        else:
            race.stopped[trial.run.settings.method] = f"One row takes it more than {most:g} ms at p95."
    return eligible


def _on_test(race: Race, request: Request, name: str) -> Results:
    name = f"test-{name}-{digest(request.flags)[:10]}"
    race.plan(request, name)
    return race.carry_out(name, None)[0]


def _test_limit(race: Race, winner: Trial) -> int | str:
    """A slow winner is tested on as many rows as the budget leaves time for."""
    if asked := race.request.chosen("limit"):
        return asked
    affordable = int((race.left - REPORT_SECONDS - 2 * winner.loading_seconds) / max(winner.seconds_per_row, 1e-9))
    is_quick = winner.seconds_per_row * race.test_rows < REPORT_SECONDS
    return "all" if is_quick or affordable >= race.test_rows else max(MIN_TEST_ROWS, affordable)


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


def _rival(race: Race, winner: Trial, tested: Trial) -> dict[str, Any] | None:
    """It is the floor that did best on validation, so the test set chooses nothing here either."""
    floors = {row["system"]: row for row in tested.run["results"] if row["floor"] and row is not tested.result}
    simple = [trial for trial in race.finalists if trial.result["system"] in floors and trial is not winner]
    if not simple:
        return None
    return _compared(tested, Trial(tested.run, floors[best_of(simple).result["system"]], tested.request))


def _learning_curve(race: Race, winner: Trial) -> dict[str, Any] | None:
    curve = race.curves[winner.result["system"]]
    if len(curve) < 2:
        return None
    return {"from": curve[-2].rows, "to": winner.rows, "available": race.available, **_compared(winner, curve[-2])}


def _confirmed(race: Race, settings: RunSettings, present: Request | None) -> tuple[dict[str, Any], list[Trial]]:
    eligible = _eligible(race, settings)
    best = best_of(eligible)
    winner = best if settings.prefer == "score" else cheapest_as_good(eligible)
    limit = _test_limit(race, winner)
    flags = {key: value for key, value in winner.request.flags.items() if key not in ("floors", "test_on")}
    if "floors" in race.request.flags:
        flags["floors"] = race.request.flags["floors"]
    request = replace(winner.request, flags=flags | {"limit": limit})
    run = _on_test(race, request, winner.result["system"])
    row = [row for row in run["results"] if row["system"] == winner.result["system"]][-1]
    tested = [Trial(run, row, request)]
    if present:
        tested.append(Trial.of_method(_on_test(race, changed(present, limit=limit), "present"), present))
    calibration = None if winner.result["floor"] else fit_calibration(winner.samples.values())
    if calibration:
        calibration["test_error"] = calibration_error(calibration, tested[0].samples.values())
    price = price_per_thousand(row, False, settings.prices)
    choice = {
        "winner": winner.name,
        "best": best.name,
        "metric": winner.metric,
        "test": tested[0].score,
        "test_rows": row["n"],
        "rival": _rival(race, winner, tested[0]),
        "present": _compared(*tested) if present else None,
        "device": run["device"].upper().replace("CUDA", "GPU"),
        "cost": {
            "seconds_per_million_rows": tested[0].seconds_per_row * 1e6,
            "price_per_million_rows": None if price is None else price * 1000,
            "latency_ms": None if winner.result["floor"] else race.latency(tested[0]),
        },
        "learning_curve": _learning_curve(race, winner),
        "calibration": calibration,
        "trials": [_described(trial) for curve in race.curves.values() for trial in curve],
        "stopped": {method: reason for method, reason in race.stopped.items() if reason},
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


def choose_system(request: Request, budget: str, out: str | Path | None, force: bool) -> tuple[Results, list[Results]]:
    """Gives the winner's run, and the present system's if there is one."""
    start = time.monotonic()
    seconds = seconds_in(budget)
    settings = _checked(request)
    folder = _folder(request, settings, out, force)
    own_flags = {key: value for key, value in request.flags.items() if key != "predictions"}
    present = changed(request, method="predictions", floors=[]) if request.chosen("predictions") else None
    with closing(Worker()) as worker:
        race = Race(replace(request, flags=own_flags), folder / RACE, worker, start + seconds)
        if present:  # A fault in the file must not cost a whole race.
            race.plan(changed(present, limit=request.chosen("limit") or "all"), "unused")
        race.run_floors()
        kind = settings.tasks[settings.task[0]].format.kind
        for method in names(request.chosen("method")) or built_in()["contenders"][kind]:
            if method != "floors":
                race.run_method(method)
        choice, tested = _confirmed(race, settings, present)
    _store_winner(tested[0], folder)
    choice |= {"budget_seconds": seconds, "seconds": time.monotonic() - start, "words": list(sentences(choice))}
    write_json(folder / CHOICE, {"format": FORMAT, **choice})
    return Results(folder), [trial.run for trial in tested[1:]]
