"""What the command line and Python can do. Each function imports only what it needs, to start quickly."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.config import Request, resolve, scoped, unused_flags
from benchmarks.console import note, show
from benchmarks.layers import Layer, merged, validated
from benchmarks.libraries import library_call, plain_call
from benchmarks.report.terminal import account_lines, grid, run_report
from benchmarks.runs.watchers import WandbRun, Watchers
from benchmarks.settings import Prices, RunSettings, Wishes
from datamodules.errors import UserError, unknown

if TYPE_CHECKING:
    from benchmarks.runs.folder import Results
    from benchmarks.scoring.compare import Comparison
    from datamodules.module import ShopDataModule
    from lit_modules.system import System

Place = str | Path
JUDGE_KEYS = ("model", "limit", "endpoints", "requests")


def _several(places: Any) -> list[Any]:
    """A list of folders or `Results`, also when only one was given."""
    return [places] if isinstance(places, str | Path | dict) else list(places)


def _listed(things: Any) -> list[Any]:
    return list(things) if isinstance(things, list | tuple) else [things] if things else []


def _results(run: Any) -> "Results":
    from benchmarks.runs.folder import Results

    return Results(getattr(run, "folder", run))


def _check_page(html: Place | None, force: bool) -> None:
    """Is called before any work, so that a refusal costs none."""
    if html:
        from benchmarks.report.page import check_page

        check_page(Path(html), force)


def _metric_changes(request: Request, *keys: str) -> "Callable[[Results, str], Layer]":
    def changes(run: "Results", task: str) -> Layer:
        asked = merged(*(scope for layer in request.layers for scope in scoped(layer, task, run.settings.method)))
        return {key: asked[key] for key in keys if key in asked}

    return changes


def _resolved(settings: dict[str, Any]) -> RunSettings:
    request = Request.of(**settings)
    resolved = resolve(request)
    if unused := unused_flags(request, resolved):
        note(f"'{resolved.method}' does not use these settings here: {', '.join(unused)}.")
    return resolved


def run(
    out: Place | None = None,
    dry_run: bool = False,
    html: Place | None = None,
    force: bool = False,
    callbacks: Any = None,
    logger: Any = None,
    **settings: Any,
) -> "Results | None":
    """Train and score one method. Returns the content of `results.json`, or None for a dry run.

    Lightning `callbacks` see the method's training and prediction, and a `logger` gets its losses and scores.
    On several nodes, or under torchrun or srun, only the first process gets the results.
    """
    resolved = _resolved(settings)
    _check_page(html, force)
    wandb = WandbRun(resolved.wandb, resolved.method) if resolved.wandb else None
    watchers = Watchers(_listed(callbacks), _listed(logger), wandb)
    with library_call():
        from benchmarks.runs.run import Run
        from benchmarks.runs.start import run_here

        if dry_run:
            from benchmarks.choice.estimate import estimates, in_words

            planned = Run(resolved, out, check=not force)
            show(*planned.plan())
            if not planned.folder.finished:
                show(f"Time: {in_words(*estimates([resolved]))}.")
            return None
        if force:
            Run(resolved, out, check=False).folder.make_room()
        if not (results := run_here(resolved, out, watchers)):
            return None
    show(*run_report(results, resolved.prices))
    for each in watchers.loggers:
        from benchmarks.report.publish import log_scores

        log_scores(each, results.method_results)
        each.finalize("success")
    if html or resolved.wandb:
        from benchmarks.scoring.compare import compare_runs

        _share(compare_runs([results]), results.folder, html, resolved.wandb)
    return results


def choose(
    budget: str = "10m",
    out: Place | None = None,
    dry_run: bool = False,
    html: Place | None = None,
    force: bool = False,
    **settings: Any,
) -> "Results | None":
    """Find the system to ship within a time `budget`. Returns the winner's run, whose `choice` says why."""
    from benchmarks.choice.decide import choose_system, plan_lines
    from benchmarks.report.choice import race_sheet
    from benchmarks.report.page import write_page
    from benchmarks.scoring.compare import compare_runs

    request = Request.of(**settings)
    _check_page(html, force)
    if dry_run:
        for line in plan_lines(request, budget):
            show(line)
        return None
    winner, present = choose_system(request, budget, out, force)
    assert winner.choice
    comparison = compare_runs([winner, *present])
    write_page(comparison, winner.folder / "report.html", None)
    race = race_sheet(winner.choice)
    show("", *winner.choice["words"], f"\n{race.title}", grid(race.header, race.texts()))
    show(*(f"{method}: {reason}" for method, reason in winner.choice["stopped"].items() if "budget" not in reason))
    show(*account_lines(*winner["rows"].values()), f"Run: {winner.folder}", f"Report: {winner.folder / 'report.html'}")
    _share(comparison, winner.folder, html, request.chosen("wandb"))
    return winner


def load(**settings: Any) -> "tuple[System, ShopDataModule]":
    """Give a method's LightningModule and its LightningDataModule, for a Trainer of your own."""
    resolved = _resolved(settings)
    with library_call():
        from benchmarks.runs.run import Run

        planned = Run(resolved, check=False)
        if not planned.system:
            raise UserError("The floors are several systems. Choose a method.")
        planned.load_method()
    return planned.system, planned.data


def study(
    name: str,
    seeds: int | None = None,
    out: Place | None = None,
    dry_run: bool = False,
    html: Place | None = None,
    force: bool = False,
    parallel: int | None = None,
    cluster: str | None = None,
    **settings: Any,
) -> "dict[str, Comparison]":
    """Run a study, or a paper's group of them. Returns each study's comparison by name."""
    from benchmarks.runs.study_grid import group_of
    from benchmarks.runs.study_plan import folder_for, plan

    request = Request.of(**settings)
    group = group_of(name, request)
    if group and html:
        raise UserError(f"`{name}` writes a page into each study's folder. Leave --html out.")
    _check_page(html, force)
    plans = {each: plan(each, request, seeds) for each in group or [name]}
    plans = {each: cells for each, cells in plans.items() if cells}
    if not plans:
        raise UserError(f"No cell of '{name}' is left by --task and --method. Choose others, or leave them out.")
    comparisons = {}
    failures = []
    for each, cells in plans.items():
        folder = Path(out, each if group else "") if out else folder_for(each, cells)
        if dry_run:
            rows = [cell.described(folder) for cell in cells]
            show(
                f"{each}: {len(cells)} runs in {folder}",
                grid(list(rows[0]), (list(row.values()) for row in rows)),
            )
            continue
        _check_page(folder / "report.html", force)
        with library_call():
            from benchmarks.runs.study import StudyRun
            from benchmarks.runs.workers import workers

            study_run = StudyRun(each, cells, folder, force)
            with workers(parallel, cluster, cells[0].settings) as available:
                entries = study_run.carry_out(available)
        failed = [cell for cell in entries if cell["error"]]
        failures += [f"{each}, {cell['label']} on {','.join(cell['tasks'])}: {cell['error']}" for cell in failed]
        if len(failed) < len(cells):
            comparisons[each] = compare([folder], against="first", html=folder / "report.html", force=force)
            _share(comparisons[each], folder, html, cells[0].settings.wandb)
            show(*(f"{cell['label']}, in {folder / cell['run']}" for cell in entries if cell["role"] == "winner"))
    if failures:
        raise UserError("\n".join([f"{len(failures)} cells failed. The same command tries them again.", *failures]))
    return comparisons


def compare(
    runs: Sequence[Any],
    html: Place | None = None,
    format: str = "table",
    against: str = "all",
    force: bool = False,
    ratings: Any = (),
    judge: str | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> "Comparison":
    """One table of runs or studies, with paired tests. `settings` may give `prices` and `metrics`.

    Written text also gets win rates: from the files `ratings` of the report's blind mode, or from the server `judge`.
    """
    from benchmarks.report import tables
    from benchmarks.scoring.compare import compare_runs

    if format not in (formats := ["table", *tables.FORMATS]):
        raise unknown("format", format, formats)
    request = Request.of(**settings).only("compare", "metrics", "prices", *(JUDGE_KEYS if judge else ()))
    if dry_run and not judge:
        raise UserError("--dry-run counts the requests of --judge. Name a judge, or leave it out.")
    _check_page(html, force)
    given = request.chosen("prices")
    prices = validated(Prices, given, "prices.") if given else None
    comparison = compare_runs(_several(runs), against, _metric_changes(request, "metrics"))
    if ratings or judge:
        from benchmarks.judging.verdicts import Judging

        judging = Judging(comparison, _several(ratings), judge, request)
        if dry_run:
            show(judging.plan())
            return comparison
        comparison = judging.judged()
    if format == "table":
        show(*tables.for_terminal(comparison, prices))
    else:
        print(tables.FORMATS[format](comparison, prices), end="")
    _share(comparison, Path(), html, None, prices)
    return comparison


def _share(
    comparison: "Comparison",
    folder: Path,
    html: Place | None,
    project: str | None,
    prices: Prices | None = None,
) -> None:
    if html:
        from benchmarks.report.page import write_page

        write_page(comparison, Path(html), prices)
        note(f"Report: {html}")
    if project:
        from benchmarks.report.publish import send

        try:
            send(comparison, project, folder, again=False)
        except UserError as error:  # The work itself succeeded.
            note(str(error))


def publish(runs: Sequence[Any], wandb: str) -> None:
    """Send finished runs or studies to the W&B project `wandb`."""
    from benchmarks.report.publish import send
    from benchmarks.scoring.compare import compare_runs

    # One at a time, since they need not share their test examples.
    folders = [Path(getattr(run, "folder", run)) for run in _several(runs)]
    for folder, comparison in [(folder, compare_runs([folder], "first")) for folder in folders]:
        send(comparison, wandb, folder)
        show(f"Sent {folder} to the W&B project {wandb}")


def merge(
    adapters: Sequence[Place],
    method: str = "mean",
    out: Place | None = None,
    weights: str | Sequence[float] | None = None,
    rank: int | None = None,
    density: float | None = None,
    force: bool = False,
    **settings: Any,
) -> Path:
    """Merge LoRA adapters into one. Returns its folder."""
    options = {
        "weights": weights.split(",") if isinstance(weights, str) else weights,
        "rank": rank,
        "density": density,
    }
    given = {name: value for name, value in options.items() if value is not None}
    request = Request.of(**merged(settings, {"merging": given}))
    with library_call():
        from benchmarks.runs.merging import merge_adapters

        folder = merge_adapters(_several(adapters), method, out, request, force)
    show(f"Merged adapter: {folder}")
    return folder


def score(folder: Any, **settings: Any) -> "Results":
    """Score a run's samples again, with any other `metrics` or `extra_metrics`. The run is left as it is."""
    from benchmarks.scoring.systems import tallied
    from benchmarks.scoring.tally import key_of

    results = _results(folder)
    request = Request.of(**settings).only("score", "metrics", "extra_metrics", "prices")
    tallies = tallied(results, _metric_changes(request, "metrics", "extra_metrics"))
    for result in results["results"]:
        scores = tallies[key_of(result)].scores()
        result |= {key: scores[key] for key in result.keys() & scores.keys()} | {
            "metrics": result["metrics"] | scores["metrics"]
        }
    prices = merged(results.settings.prices.model_dump(), request.chosen("prices") or {})
    show(*run_report(results, validated(Prices, prices, "prices.")))
    return results


def explain(folder: Any, id: str, question: str | None = None) -> dict[str, Any]:
    """Ask a run's model why it chose what it did for one question."""
    results = _results(folder)
    with library_call():
        from benchmarks.runs.explain import explanation

        told = explanation(results, str(id), question)
    show(*(f"Given: {title}" for title in told["given"]), f"Chosen: {told['chosen']}", f"Target: {told['target']}")
    show(f"\n{told['explanation']}")
    return told


def predict(
    folder: Any,
    input: Place,
    out: Place,
    task: str | None = None,
    force: bool = False,
    top: int | None = None,
    **settings: Any,
) -> Path:
    """Answer each row of a table with a run's system. Returns the file that was written.

    With `top`, each row also gets a list of its best answers. `settings` may give `min_precision`.
    """
    results = _results(folder)
    precision = Request.of(**settings).only("predict", "min_precision").chosen("min_precision")
    wishes = validated(Wishes, {"top": top, "min_precision": precision})
    with library_call():
        from benchmarks.runs.deploy import predict_file

        predicted = predict_file(results, Path(input), Path(out), task, force, wishes)
    answered = predicted.rows - predicted.unanswered.total()
    show(f"Wrote {predicted.rows:,} rows to {out}, with {answered:,} answers in the column '{predicted.column}'.")
    show(*(f"Left empty: {rows:,} {reason}." for reason, rows in predicted.unanswered.items()))
    return Path(out)


def export(folder: Any, out: Place, force: bool = False, format: str = "native") -> Path:
    """Write a run's system as files that load without this package. Returns their folder."""
    results = _results(folder)
    with library_call():
        from benchmarks.runs.export import export_model

        export_model(results, Path(out).resolve(), force, format)
    show(f"Exported to {out}")
    return Path(out)


def data(out: Place | None = None, force: bool = False, **settings: Any) -> None:
    """Fetch and check a task's data, count its rows and show a prompt. With `out`, write its splits there."""
    request = Request.of(**settings)
    resolved = resolve(request)
    with plain_call():
        from benchmarks.report.preview import data_report
        from benchmarks.runs.tasks import task_loader
        from datamodules.split_files import write_splits

        loaded = task_loader(resolved, must_train=False).load()
        for name, task in loaded.items():
            show(*data_report(task, resolved))
            if out:
                # A profile's sizes are for its own small models, so only the user's cut the files.
                sizes = {"train": "train_size", "validation": "validation_size", "test": "limit"}
                samples = {split: getattr(task, split) for split, key in sizes.items() if key in request.flags}
                written = write_splits(task, samples, Path(out, name if len(loaded) > 1 else ""), force)
                show(*(f"Wrote {rows:,} rows to {path}" for path, rows in written.items()))


def tasks(**settings: Any) -> None:
    """List the tasks, methods, profiles and studies."""
    request = Request.of(**settings)
    for section in ("tasks", "methods", "profiles", "studies"):
        show(
            grid(
                [section, ""],
                ([name, entry.get("about")] for name, entry in request.declared(section).items()),
            )
        )
