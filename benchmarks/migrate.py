"""What release 0.2 stored, read in today's terms."""

from pathlib import Path
from typing import Any

from benchmarks.layers import Layer, flattened, merged, read_yaml
from datamodules.section import Section
from datamodules.settings import PromptSettings
from lit_modules.adapters.card import Card
from lit_modules.methods import LANGUAGE_MODEL, RERANKER

STORED_KEYS = {"method", "task", "profile", "keep_out", "study_scale", "engine", "merging", "requests", "methods"}
"""Its config.yaml spells out every setting, which one that a person wrote does not."""
UNSTORED_PROMPT = {
    "field_tokens": None,
    "history": None,
    "prompt": {key: PromptSettings.model_fields[key].default for key in ("item", "candidate", "list_labels")},
}
"""Its cards leave these out where they were at their defaults."""


def read_config(path: Path) -> Layer:
    config = read_yaml(path)
    tasks = config.get("tasks")
    if not (config.keys() >= STORED_KEYS and isinstance(tasks, dict)):
        return config
    if config.pop("only_for", None):
        for method in config["methods"].values():
            if method.get("module") == LANGUAGE_MODEL:
                method["module"] = RERANKER
    config = {"start_from": None, "curriculum": 0} | config
    earlier = [name for name, task in tasks.items() if isinstance(task, dict) and "data_version" not in task]
    rules: Layer = {"data_version": 1, "max_left_out": 1, "shots_by": "seeded", "options": None, "no_repeat": None}
    # A task of the user's may bear the name of one that is built in today, and must not take on its settings.
    rules |= {"prompt": {"list_labels": False}, "format": {"positive": None}}
    return merged(config, {"tasks": dict.fromkeys(earlier, rules)})


def card_prompt(card: Card, task: str) -> Layer:
    return merged(UNSTORED_PROMPT, card.prompts[task]) if task in card.prompts else {}


def is_same_checkpoint(stored: Card, planned: Card, settings: Section) -> bool:
    """Tells whether a card of release 0.2, whose name came from other keys, holds the planned weights."""
    defaults = {key: field.default for key, field in type(settings).model_fields.items()}
    defaults = {key: value.model_dump() if isinstance(value, Section) else value for key, value in defaults.items()}

    def described(card: Card) -> dict[str, Any]:
        prompts = {task: card_prompt(card, task) for task in card.prompts}
        examples = {task: rows["fingerprint"] for task, rows in card.examples.items()}
        return {"revision": card.base.revision, "parents": card.parents, "prompts": prompts, "examples": examples}

    known = flattened({**described(stored), "training": merged(defaults, stored.training)})
    wanted = flattened({**described(planned), "training": planned.training})
    same_tasks = stored.examples.keys() == planned.examples.keys()
    return same_tasks and all(known.get(key, value) == value for key, value in wanted.items())
