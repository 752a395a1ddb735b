"""From a run's settings to its tasks."""

from benchmarks.settings import RunSettings
from datamodules.loading import TaskLoader


def task_loader(settings: RunSettings, learn_from: str = "train", must_train: bool = True) -> TaskLoader:
    return TaskLoader(
        {name: settings.tasks[name] for name in settings.task},
        keep_out={name: settings.tasks[name] for name in settings.keep_out},
        learns=settings.trains,
        seed=settings.seed,
        split_seed=settings.split_seed,
        learn_from=learn_from,
        must_train=must_train,
    )
