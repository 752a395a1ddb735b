"""From saved predictions to the files of a finished run."""

from importlib.metadata import version
from typing import Any, NamedTuple

from benchmarks.runs.folder import RunFolder, is_whole
from benchmarks.runs.gallery import gallery
from benchmarks.runs.predict import Predictions
from benchmarks.scoring.tally import Tally, tally
from datamodules.module import ShopDataModule
from lit_modules import distributed
from lit_modules.adapters.card import Card
from lit_modules.hardware import device_of

VERSIONS = ("aislebench", "torch", "lightning", "transformers", "peft")


class Fitted(NamedTuple):
    """What the method's answers rest on."""

    card: Card | None
    checkpoint: str | None
    step_seconds: dict[str, float]


def _cost(predictions: Predictions, counted: Tally, fitted: Fitted) -> dict[str, float]:
    card = fitted.card
    trains = predictions.system.settings.trains
    return {
        "fit_seconds": (card.fit_seconds if card else 0.0) + fitted.step_seconds.get(predictions.task, 0),
        "predict_seconds": predictions.cost["predict_seconds"],
        "prompt_tokens": counted.sums["prompt_tokens"],
        "output_tokens": counted.sums["output_tokens"],
        "peak_memory_mb": max(predictions.cost["peak_memory_mb"], card.peak_memory_mb if card and trains else 0),
    }


def write_outcome(
    folder: RunFolder, data: ShopDataModule, every: list[Predictions], fitted: Fitted, sizes: dict[str, Any] | None
) -> None:
    settings = folder.settings
    by_name = {(predictions.task, predictions.system.name): predictions for predictions in every}
    samples = folder.write_samples(sample for predictions in every for sample in predictions.samples())
    rows = {name: task.summary() for name, task in data.tasks.items()}
    whole = {name for name in rows if is_whole(settings.tasks[name], rows[name])}
    results = []
    for (task, name, decoding), counted in tally(samples, settings.tasks, whole).items():
        predictions = by_name[task, name]
        basis = Fitted(None, None, {}) if predictions.is_floor else fitted
        head: dict[str, Any] = {"task": task, "data": settings.tasks[task].data, "system": name, "decoding": decoding}
        head |= {"floor": predictions.is_floor, "checkpoint": basis.checkpoint}
        if (threshold := predictions.system.thresholds.get(task)) is not None:
            head["threshold"] = threshold
        results.append({**head, **counted.scores(), "cost": _cost(predictions, counted, basis)})
    if questions := {name: gallery(task) for name, task in data.tasks.items() if task.has_items}:
        folder.write_gallery(questions)
    folder.finish(
        {
            "results": results,
            "versions": {name: version(name) for name in VERSIONS},
            "device": device_of(settings).type,
            "processes": distributed.world_size(),
            "engine": sizes,
            "rows": rows,
            "card": fitted.card.model_dump(exclude={"seen"}) if fitted.card else None,
        }
    )
