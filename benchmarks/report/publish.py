"""Finished runs, sent to Weights & Biases through Lightning's logger."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.report.charts import overall_charts, task_charts
from benchmarks.report.tables import flat_rows
from benchmarks.runs.folder import Results
from benchmarks.scoring.compare import Comparison
from datamodules.errors import UserError, first_line


def send(comparison: Comparison, project: str, folder: Path) -> None:
    """A W&B run per system, and one more for the comparison. W&B keeps its own files in `folder`."""
    group = next((run.study for run in comparison.runs if run.study), None) or folder.name
    floors_sent: set[tuple[str, str]] = set()
    try:
        for label, run, study in comparison.runs:
            for system in dict.fromkeys(result["system"] for result in run["results"]):
                results = [result for result in run["results"] if result["system"] == system]
                if floor := results[0]["floor"]:
                    results = [result for result in results if (result["task"], system) not in floors_sent]
                    floors_sent |= {(result["task"], system) for result in results}
                if results:
                    name = f"{system} (floor)" if floor else label
                    with _wandb_run(project, folder, study or group, name, "floor" if floor else "system") as logger:
                        _log_system(logger, run, results)
        with _wandb_run(project, folder, group, "comparison", "comparison") as logger:
            _log_comparison(logger, comparison)
    except Exception as error:
        raise UserError(
            f"W&B failed: {first_line(error)}\nThe results are safe. "
            f"Send them later with: lightning publish {folder} --wandb {project}"
        ) from error


@contextmanager
def _wandb_run(project: str, folder: Path, group: str, name: str, kind: str) -> Iterator[Any]:
    import wandb
    from lightning.pytorch.loggers import WandbLogger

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
        reinit="create_new",
        settings=private,
    )
    try:
        yield WandbLogger(experiment=experiment)
    finally:
        experiment.finish()


def _log_system(logger: Any, run: Results, results: list[dict[str, Any]]) -> None:
    floor = results[0]["floor"]
    config = (
        {"task": [result["task"] for result in results]}
        if floor
        else run.settings.model_dump(mode="json", exclude={"endpoints"})
    )
    logger.log_hyperparams({**config, "system": results[0]["system"], "floor": floor})
    for row in [] if floor else (run["card"] or {}).get("history", []):
        logger.log_metrics({name: value for name, value in row.items() if name != "step"}, step=int(row["step"]))
    summary: dict[str, float] = {}
    for result in results:
        # Every system's headline has the same key, whether or not it writes text.
        prefix = result["task"] + "/constrained" * (result["decoding"] == "constrained")
        for name, estimate in result["metrics"].items():
            summary |= {
                f"{prefix}/{name}" + ("" if end == "value" else f"_{end}"): value for end, value in estimate.items()
            }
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
