"""What an adapter's folder says about its prompts: a tokenizer, a chat template, and the place of the answer."""

import shutil
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

from datamodules.errors import UserError
from datamodules.files.cache import write_json
from lit_modules.adapters.card import FILE, read_card
from lit_modules.pretrained import Pretrained, locate

TEMPLATE_FILE = "chat_template.jinja"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json", TEMPLATE_FILE),
)
POSITION_FILE = "answer_position.json"
"""Marks a checkpoint that learnt its answers where the template puts them, if that may not be the usual place."""


def _tokenizer_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).exists()}


def adapter_tokenizer(folder: Path, base: Any) -> Any:
    """The tokenizer that was saved with the adapter. What the folder lacks comes from the `base` tokenizer."""
    files = _tokenizer_files(folder)
    if not files:
        return base
    if files.keys() & VOCABULARY_FILES:
        return Pretrained(str(folder), "", folder).tokenizer()
    if files.keys() != {TEMPLATE_FILE}:
        raise UserError(f"{folder} has a tokenizer's settings but no tokenizer.json. Save its whole tokenizer there.")
    tokenizer = copy(base)
    tokenizer.chat_template = (folder / TEMPLATE_FILE).read_text(encoding="utf-8")
    return tokenizer


def mark_template_position(folder: Path) -> None:
    write_json(folder / POSITION_FILE, {"answer_position": "template"})


def answers_after_generation_prompt(folder: Path) -> bool:
    """Unmarked checkpoints of ours learnt their answers right after the generation prompt, whatever the template."""
    return (folder / FILE).exists() and not (folder / POSITION_FILE).exists()


def check_same_tokenizer(folders: Sequence[Path]) -> None:
    """Trainers often save the base's tokenizer unchanged, so tokenizers are compared where their files differ."""
    first, *others = folders
    for other in others:
        if _tokenizer_files(other) != _tokenizer_files(first) and _behaviour(other) != _behaviour(first):
            raise UserError(
                f"{first} and {other} were trained with different tokenizers or chat templates. "
                "Merge adapters that share them."
            )


def _behaviour(folder: Path) -> tuple[Any, ...]:
    if _tokenizer_files(folder).keys() & VOCABULARY_FILES:
        base = None
    else:
        model = read_card(folder).base
        base = locate(model.model, model.revision).tokenizer()
    tokenizer = adapter_tokenizer(folder, base)
    return tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token


def inherit_prompting(parents: Sequence[Path], folder: Path) -> None:
    """Have a merged adapter prompted as its parents were."""
    for name in _tokenizer_files(parents[0]):
        shutil.copyfile(parents[0] / name, folder / name)
    marked = any((parent / POSITION_FILE).exists() for parent in parents)
    if marked or not any(map(answers_after_generation_prompt, parents)):
        mark_template_position(folder)
