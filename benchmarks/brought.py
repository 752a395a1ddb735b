"""The settings that a checkpoint brings with it. A card is data: it names no code and no server."""

from benchmarks.layers import Layer, flattened, merged
from datamodules.errors import UserError
from datamodules.settings import PromptSettings
from lit_modules.adapters.card import FEATURE_KEYS, LOADING_KEYS, PROMPT_KEYS, Card

# A card leaves these out where they were at their defaults, and the profile must not now fill them in.
UNSET = {
    "field_tokens": None,
    "history": None,
    "prompt": {key: PromptSettings.model_fields[key].default for key in PromptSettings.hashed_when_set},
}
FIXED_KEYS = ("prompt", "format", "stages", "fusion", "split")


def brought_by(card: Card, task: str, asked: Layer) -> Layer:
    """Its base, prompt, split and way of loading. Asking for another prompt, fusion or split is an error."""
    prompt = {key: value for key, value in card.prompts.get(task, {}).items() if key in PROMPT_KEYS}
    loading = {key: card.training[key] for key in (*LOADING_KEYS, *FEATURE_KEYS) if key in card.training}
    if "summaries" in loading:
        loading["summaries"] = {**loading["summaries"], "api": None}
    split = {"split": card.splits.get(task), "split_seed": card.split_seed}
    # Without a record of its rows, only the split that it was trained with keeps them out of the test.
    unrecorded = task in card.examples and task not in card.seen
    fixed = (*FIXED_KEYS, "split_seed") if unrecorded else FIXED_KEYS
    brought = merged(
        {"data_version": 1, "max_left_out": 1, "split_seed": 0} if unrecorded else {},
        UNSET if prompt else {},
        prompt,
        loading,
        {key: own for key, own in split.items() if own is not None},
    )
    theirs = flattened({key: brought[key] for key in fixed if key in brought})
    for key, value in flattened(asked).items():
        if theirs.get(key, value) != value:
            raise UserError(f"The adapter was trained with another '{key}' for {task}. Leave that setting out.")
    return {"model": card.base.model or None, "revision": card.base.revision, **brought}
