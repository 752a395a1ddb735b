"""For a task with a positive label: the log-odds above which a system gives it, chosen for F1 on validation."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from datamodules.formats import Label
from datamodules.module import ShopDataModule
from datamodules.samples import Sample
from lit_modules import distributed
from lit_modules.settings import PredictionSettings
from lit_modules.system import System
from lit_modules.trainer import trainer_for


def best_threshold(margins: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Gives the middle of the best gap between margins. Without both labels, or any gap, there is nothing to choose."""
    values, places = np.unique(margins, return_inverse=True)
    if len(values) < 2 or is_positive.all() or not is_positive.any():
        return None
    right = is_positive.sum() - np.cumsum(np.bincount(places, is_positive))[:-1]
    predicted = len(margins) - np.cumsum(np.bincount(places))[:-1]
    gap = int(np.argmax(right / (predicted + is_positive.sum())))
    return float(values[gap : gap + 2].mean())


def threshold_of(labels: Label, samples: Iterable[Sample]) -> float | None:
    scored = {sample["id"]: sample for sample in samples if sample["scores"]}.values()
    margins = np.array([labels.margin(sample["scores"] or {}) for sample in scored])
    return best_threshold(margins, np.array([sample["target"] == labels.positive for sample in scored], dtype=bool))


def choose_thresholds(system: System, data: ShopDataModule) -> None:
    if isinstance(system.settings, PredictionSettings):
        return
    for name, task in system.tasks.items():
        if task.settings.format.positive and len(task.validation) and name not in system.thresholds:
            system.thresholds[name] = distributed.broadcast(partial(_on_validation, system, data, name))


def _on_validation(system: System, data: ShopDataModule, name: str) -> float | None:
    labels = system.tasks[name].format
    assert isinstance(labels, Label)
    with trainer_for(system.settings) as trainer:
        chunks: Any = trainer.predict(system, data.loader(data.chunks(name, "validation"), "validation"))
    return threshold_of(labels, [sample for chunk in chunks for sample in chunk])
