"""A config.yaml that a run stored under earlier rules, brought up to date so that it means what it meant."""

from pathlib import Path

from benchmarks.layers import Layer, merged, read_yaml

STORED_KEYS = {"method", "task", "profile", "keep_out", "study_scale", "engine", "merging", "requests", "methods"}
"""A stored config spells out every setting, which one that a person wrote does not."""


def read_config(path: Path) -> Layer:
    config = read_yaml(path)
    tasks = config.get("tasks")
    if not (config.keys() >= STORED_KEYS and isinstance(tasks, dict)):
        return config
    earlier = [name for name, task in tasks.items() if isinstance(task, dict) and "data_version" not in task]
    return merged(config, {"tasks": {name: {"data_version": 1, "max_left_out": 1} for name in earlier}})
