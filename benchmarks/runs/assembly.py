"""From a run's settings to its parts: the data, the base model, the method's system and the floors."""

from pathlib import Path

import torch

from benchmarks.layers import validated
from benchmarks.runs.tasks import task_loader
from benchmarks.scoring.extras import ExtraMetric
from benchmarks.scoring.measure import Measure
from benchmarks.scoring.validation import TaskMetric
from benchmarks.settings import RunSettings
from datamodules.classes import named_class
from datamodules.errors import UserError
from datamodules.module import ShopDataModule
from lit_modules.adapters.card import Base
from lit_modules.baselines.floor_names import floor_class
from lit_modules.baselines.floors import Floor
from lit_modules.pretrained import Pretrained, locate
from lit_modules.settings import SystemSettings, TrainingSettings
from lit_modules.system import System


def load_data(settings: RunSettings, learn_from: str = "train") -> ShopDataModule:
    batch_size = settings.batch_size if isinstance(settings, TrainingSettings) else None
    data = ShopDataModule(task_loader(settings, learn_from=learn_from), batch_size)
    data.setup()
    return data


def base_of(settings: SystemSettings, wanted: Base | None) -> Pretrained:
    """Gives the model to load, which must be `wanted` if an adapter was trained on that."""
    if not wanted:
        return locate(settings.model, settings.revision)
    base = locate(settings.model, settings.revision if settings.model == wanted.model else None)
    revision = wanted.revision
    # A plain PEFT folder may name a path on another machine. Then the user's word is all there is.
    if not revision and wanted.model and wanted.model != base.name:
        elsewhere = wanted.model.startswith(("/", ".")) and not Path(wanted.model).is_dir()
        revision = None if elsewhere else locate(wanted.model).revision
    if revision and revision != base.revision:
        raise UserError(
            f"The adapter was trained on {wanted}, not on {base.name} (revision {base.revision}). "
            "Leave --model out, or pass the model that it was trained on."
        )
    return base


def system_class(settings: RunSettings) -> type[System]:
    kind = named_class(settings.module, System)
    for name in settings.task:
        kind.check_format(settings.method, name, settings.tasks[name])
    return kind


def new_system(settings: RunSettings, data: ShopDataModule) -> System:
    system = system_class(settings)(settings.method, settings, data.tasks)
    system.check()
    system.score_with(lambda task: TaskMetric(Measure(task.settings)))
    return system


def new_floors(settings: RunSettings, data: ShopDataModule) -> list[Floor]:
    """Gives the floors that the data gives something to go on."""
    floors = []
    for name, task in data.tasks.items():
        for entry in dict.fromkeys(
            [*task.settings.floors, *system_class(settings).more_floors(settings, task.settings)]
        ):
            if entry == settings.method:  # The method itself stands in the table.
                continue
            kind = floor_class(entry, task.settings.format.kind)
            shared = settings.model_dump(include=set(kind.Settings.model_fields))
            options = task.settings.options.get(kind.__name__, {})
            floor_settings = validated(kind.Settings, shared | options, f"options.{kind.__name__}.")
            floor = kind(entry.rpartition(":")[2], floor_settings, {name: task})
            if task.settings.data_version == 1 or floor.applies():
                floors.append(floor)
    if settings.kind == "floors" and not floors:
        raise UserError("No floor applies to this data. Add training rows, or choose another method.")
    return floors


def check_metrics(data: ShopDataModule) -> None:
    """Tries each metric before any model is loaded."""
    for task in data.tasks.values():
        Measure(task.settings)
        examples = task.test.take(range(min(8, len(task.test))))
        for name in task.settings.extra_metrics:
            ExtraMetric(name, task.format.labels).values([(row.group, row.target, row.target) for row in examples])


def check_gpu(settings: RunSettings) -> None:
    loads_a_model = settings.needs_model and not settings.served
    if settings.needs_gpu and loads_a_model and settings.device == "auto" and not torch.cuda.is_available():
        cause = "its build is for the CPU"
        if torch.version.cuda:
            cause = f"there is none, or the driver is too old for its CUDA {torch.version.cuda}"
        raise UserError(
            f"The profile '{settings.profile}' needs a GPU, and PyTorch sees none: {cause}. "
            "Mend that, choose --profile quick, or run on the CPU all the same with --set device=cpu."
        )
