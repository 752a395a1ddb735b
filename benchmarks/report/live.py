"""A run, logged to Weights & Biases while it goes on. A failure of W&B never costs the run."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lightning.pytorch.loggers import WandbLogger

from benchmarks.console import note
from benchmarks.report.publish import log_config, log_history, log_scores, sent_marker, wandb_experiment
from benchmarks.runs.folder import Results, RunFolder
from benchmarks.runs.watchers import WandbRun
from datamodules.errors import first_line
from datamodules.files.cache import read_checked, write_checked


class LiveLogger(WandbLogger):
    failure: Exception | None = None
    saw_training = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.saw_training |= "train/loss" in metrics
        try:
            if not self.failure:
                super().log_metrics(metrics, step)
        except Exception as error:  # The client has many classes of its own.
            self.failure = error


@contextmanager
def logged_live(target: WandbRun | None, folder: RunFolder) -> Iterator[list[LiveLogger]]:
    """Yields the logger, if there is one to be had. A resumed run finds its W&B id among its progress."""
    if not target:
        yield []
        return
    record = folder.progress / "wandb.json"
    run_id = (read_checked(record) or {}).get("id") or uuid.uuid4().hex[:12]
    write_checked(record, {"id": run_id})
    place = Path(target.folder or folder.path)
    stack = ExitStack()
    logger = None
    with _excused():
        group = target.group or place.name
        experiment = stack.enter_context(wandb_experiment(target.project, place, group, target.name, "system", run_id))
        logger = LiveLogger(experiment=experiment)
        log_config(logger, folder.settings)
    try:
        yield [logger] if logger else []
        if logger:
            with _excused():
                _log_outcome(logger, Results(folder.path))
                stack.close()
                sent_marker(folder.path, target.project).touch()
    finally:
        with _excused():
            stack.close()


def _log_outcome(logger: LiveLogger, results: Results) -> None:
    if not logger.saw_training:
        log_history(logger, results)
    log_scores(logger, results.method_results)
    if logger.failure:
        raise logger.failure


@contextmanager
def _excused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note(f"W&B cannot be reached now, and the run goes on without it: {first_line(error)}")
