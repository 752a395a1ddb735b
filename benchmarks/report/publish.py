"""Finished runs, sent to Weights & Biases through Lightning's logger."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.report.charts import overall_charts, task_charts
from benchmarks.report.tables import flat_rows
from benchmarks.runs.folder import RESULTS, Results
from benchmarks.scoring.compare import Comparison
from benchmarks.settings import RunSettings
from datamodules.errors import UserError, first_line
from datamodules.files.cache import cache_folder
from datamodules.hashing import digest, digest_file
from datamodules.samples import Result


def sent_marker(folder: Path, project: str) -> Path:
    """Gives the file that shows a run's method to have been logged live."""
    return cache_folder("wandb") / digest([str(folder.resolve()), project, digest_file(folder / RESULTS)])


def send(comparison: Comparison, project: str, folder: Path, again: bool = True) -> None:
    """Makes a W&B run per system, and one for the comparison. Unless `again`, those logged live are left out."""
    group = next((run.study for run in comparison.runs if run.study), None) or folder.name
    floors_sent: set[tuple[str, str]] = set()
    try:
        for label, run, study in comparison.runs:
            if run.method_results and (again or not sent_marker(run.folder, project).exists()):
                with _wandb_run(project, folder, study or group, label, "system") as logger:
                    log_config(logger, run.settings)
                    log_history(logger, run)
                    log_scores(logger, run.method_results)
            for name in dict.fromkeys(result["system"] for result in run["results"] if result["floor"]):
                results = [row for row in run["results"] if row["floor"] and row["system"] == name]
                results = [result for result in results if (result["task"], name) not in floors_sent]
                floors_sent |= {(result["task"], name) for result in results}
                if results:
                    with _wandb_run(project, folder, study or group, f"{name} (floor)", "floor") as logger:
                        tasks = [result["task"] for result in results]
                        logger.log_hyperparams({"task": tasks, "system": name, "floor": True})
                        log_scores(logger, results)
        with _wandb_run(project, folder, group, "comparison", "comparison") as logger:
            _log_comparison(logger, comparison)
    except Exception as error:
        raise UserError(
            f"W&B failed: {first_line(error)}\nThe results are safe. "
            f"Send them later with: lightning publish {folder} --wandb {project}"
        ) from error


@contextmanager
def wandb_experiment(
    project: str, folder: Path, group: str, name: str, kind: str, run_id: str | None = None
) -> Iterator[Any]:
    """W&B keeps its own files in `folder`. An experiment with the same `run_id` is continued."""
    import wandb

    # Nothing about the machine or the user's code is sent. A run that the caller has open is left alone.
    private = wandb.Settings(
        silent=True,
        console="off",
        disable_git=True,
        x_disable_stats=True,
        x_disable_meta=True,
        x_save_requirements=False,
    )
    experiment = wandb.init(
        project=project,
        dir=folder.resolve(),
        group=group,
        name=name,
        job_type=kind,
        id=run_id,
        resume="allow" if run_id else None,
        reinit="create_new",
        settings=private,
    )
    try:
        yield experiment
    finally:
        experiment.finish()


@contextmanager
def _wandb_run(project: str, folder: Path, group: str, name: str, kind: str) -> Iterator[Any]:
    from lightning.pytorch.loggers import WandbLogger

    with wandb_experiment(project, folder, group, name, kind) as experiment:
        yield WandbLogger(experiment=experiment)


def log_config(logger: Any, settings: RunSettings) -> None:
    config = settings.model_dump(mode="json", exclude={"endpoints", "wandb"})
    logger.log_hyperparams({**config, "system": settings.method, "floor": False})


def log_history(logger: Any, run: Results) -> None:
    for row in (run["card"] or {}).get("history", []):
        logger.log_metrics({name: value for name, value in row.items() if name != "step"}, step=int(row["step"]))


def log_scores(logger: Any, results: list[Result]) -> None:
    summary: dict[str, Any] = {}
    for result in results:
        # Every system's headline has the same key, whether or not it writes text.
        prefix = f"{result['task']}/constrained" if result["decoding"] == "constrained" else result["task"]
        for name, estimate in result["metrics"].items():
            for end, value in estimate.items():
                summary[f"{prefix}/{name}" if end == "value" else f"{prefix}/{name}_{end}"] = value
        summary |= {f"{prefix}/{name}": value for name, value in {"n": result["n"], **result["cost"]}.items()}
    logger.log_metrics(summary)


def _log_comparison(logger: Any, comparison: Comparison) -> None:
    import wandb

    sheet = flat_rows(comparison, None)
    header = sheet.header
    logger.log_table("comparison", columns=header, data=[[row.get(name) for name in header] for row in sheet.rows])
    charts = {
        f"{task}/{name}": figure
        for task in comparison.entries
        for name, figure in task_charts(comparison, task, None).items()
    }
    charts |= overall_charts(comparison)
    logger.log_metrics({name: wandb.Plotly(figure) for name, figure in charts.items()})
