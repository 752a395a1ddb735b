"""The metrics, found by name."""

from benchmarks.scoring.metrics import attributes, grades, labels, rankings, texts
from benchmarks.scoring.metrics.base import Metric, Validity
from datamodules.classes import named_class
from datamodules.errors import UserError, unknown
from datamodules.settings import TaskSettings

BUILT_IN: tuple[type[Metric], ...] = (
    Validity,
    labels.LabelF1,
    labels.LabelSetF1,
    labels.PositiveF1,
    labels.LevelAccuracy,
    labels.SpanF1,
    texts.Rouge,
    texts.InventedNumbers,
    texts.Repetition,
    texts.Copying,
    rankings.HitRate,
    rankings.TargetRank,
    grades.QueryNdcg,
    grades.Spearman,
    grades.ReciprocalRank,
    attributes.PairF1,
    attributes.InventedValues,
)
NAMES = {name for metric in BUILT_IN for name in metric.names}


def find_metric(entry: str, task: TaskSettings) -> tuple[type[Metric], tuple[str, ...]]:
    """Gives the class for an entry of `metrics`, and the names that the entry asks for."""
    if ":" in entry:
        kinds = [named_class(entry, Metric)]
    elif not (kinds := [metric for metric in BUILT_IN if entry in metric.names]):
        raise unknown("built-in metric (others are module:Class, or go in extra_metrics)", entry, NAMES)
    for kind in kinds:
        if kind.suits(task):
            return kind, kind.names if ":" in entry else (entry,)
    if issubclass(kinds[-1], grades.QueryMetric) and task.format.kind == "label":
        raise UserError(f"'{entry}' must know what each label is worth. Give `gains`, or remove it from `metrics`.")
    raise UserError(f"'{entry}' does not score answers of the kind {task.format.kind}. Remove it from `metrics`.")


def headline_of(task: TaskSettings) -> tuple[str, int]:
    """Gives the name of the task's first metric, with 1 where more of it is better and -1 where less is."""
    kind, names = find_metric(task.metrics[0], task)
    return names[0], 1 if kind.higher_is_better else -1
