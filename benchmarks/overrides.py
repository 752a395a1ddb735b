"""The settings that a checkpoint overrides. A card is data: it names no code and no server."""

from benchmarks.layers import Layer, flattened, merged
from benchmarks.migrate import card_prompt
from datamodules.errors import UserError
from datamodules.section import Use
from datamodules.settings import TaskSettings
from lit_modules.adapters.card import Card
from lit_modules.settings import SystemSettings


def checkpoint_overrides(card: Card, task: str, asked: Layer, settings: type[SystemSettings]) -> Layer:
    """Gives its base, prompt, split and way of loading. Asking for another of what is fixed is an error."""
    prompt = {key: value for key, value in card_prompt(card, task).items() if key in TaskSettings.keys_for(Use.STORED)}
    loading = {key: value for key, value in card.training.items() if key in settings.keys_for(Use.STORED)}
    if "summaries" in loading:
        loading["summaries"] = {**loading["summaries"], "api": None}
    split = {"split": card.splits.get(task), "split_seed": card.split_seed}
    fixed = TaskSettings.keys_for(Use.FIXED) | settings.keys_for(Use.FIXED)
    earlier_rules: Layer = {}
    if task in card.examples and task not in card.seen:
        # Without a record of its rows, only the split that it was trained with keeps them out of the test.
        earlier_rules = {"data_version": 1, "max_left_out": 1, "split_seed": 0, "no_repeat": None}
        fixed.add("split_seed")
    overrides = merged(
        earlier_rules, prompt, loading, {key: value for key, value in split.items() if value is not None}
    )
    trained_with = flattened({key: overrides[key] for key in fixed & overrides.keys()})
    for key, value in flattened(asked).items():
        if trained_with.get(key, value) != value:
            raise UserError(f"The adapter was trained with another '{key}' for {task}. Leave that setting out.")
    return {"model": card.base.model or None, "revision": card.base.revision, **overrides}
