"""`card.json`: what a checkpoint was trained from. It is written last, so it also marks a whole checkpoint."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from datamodules.errors import UserError, first_line
from datamodules.files.cache import write_json
from datamodules.hashing import digest, digest_files
from lit_modules.methods import BUILT_IN, LANGUAGE_MODEL

FORMAT = 1
FILE = "card.json"


class Base(BaseModel):
    model: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.model} (revision {self.revision})" if self.revision else self.model


class Card(BaseModel):
    format: int = FORMAT
    method: str = "lora"
    kind: str | None = None
    """The method's kind of model. Cards of release 0.2 and plain PEFT folders have none."""
    base: Base
    prompts: dict[str, dict[str, Any]] = {}
    """By task, its settings that affect the weights."""
    examples: dict[str, dict[str, Any]] = {}
    """By task: how many rows were trained on, of how many, and their fingerprint."""
    splits: dict[str, str] = {}
    """By task about items, how it was split. Another split would test on its training bundles."""
    split_seed: int | None = None
    seen: dict[str, str] = {}
    """By task, the packed hashes of the rows that it learnt from. A card of `data_version` 1 has none."""
    training: dict[str, Any] = {}
    features: list[str] = []
    parents: list[str] = []
    """The hashes of the weights that were merged, or the name of the stage before."""
    merge: dict[str, Any] | None = None
    mixing: dict[str, list[float]] = {}
    """For a `tuned` merge: by layer, each parent's fitted weight."""
    weights: str | None = None
    """The hash of the trained weights, by which damage shows."""
    fit_seconds: float = 0.0
    """For a merge, this includes training its parents."""
    merge_seconds: float = 0.0
    peak_memory_mb: float = 0.0
    history: list[dict[str, float]] = []
    validation_score: float | None = None
    """The kept epoch's headline metric as a mean over the tasks, negated where less is better."""

    @property
    def model_kind(self) -> str:
        module = self.training.get("module", LANGUAGE_MODEL)
        return self.kind or (BUILT_IN[module].settings.kind if module in BUILT_IN else "other")

    def folder(self) -> Path:
        """Named after everything that determines the weights, and nothing else."""
        examples = {task: rows["fingerprint"] for task, rows in self.examples.items()}
        identity = [self.base.revision, self.prompts, examples, self.training, self.parents, self.merge]
        method = self.merge["method"] if self.merge else self.method
        return Path(
            "checkpoints", f"{'+'.join(sorted(self.prompts)) or 'merge'}-{method}-{digest(identity)[:10]}"
        ).resolve()

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, self.model_dump())


def read_card(folder: Path) -> Card:
    """A plain PEFT folder gets a card that names only its base."""
    path = next((folder / name for name in (FILE, "adapter_config.json") if (folder / name).exists()), None)
    if path is None:
        raise UserError(
            f"{folder} is not a finished checkpoint: it has no {FILE} or adapter_config.json. "
            "Pass a folder from checkpoints/, or one that PEFT saved."
        )
    try:
        content = json.loads(path.read_bytes())
        if path.name != FILE:
            return Card(base=Base(model=content.get("base_model_name_or_path") or ""))
        if content["format"] > FORMAT:
            raise UserError(f"{path} has format {content['format']}, which is newer than {FORMAT}. Upgrade aislebench.")
        return Card.model_validate(content)
    except (ValueError, KeyError, TypeError, AttributeError, ValidationError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Restore it, or train again.") from error


def weights_hash(folder: Path) -> str:
    names = ("*.safetensors", "*.bin", "*config.json")
    return digest_files(path for name in names for path in folder.glob(name))


def prompting_hash(folder: Path) -> str:
    """Gives a hash of the tokenizer and the chat template that an adapter may bring."""
    return digest_files(path for name in ("*.json", "*.jinja") for path in folder.glob(name) if path.name != FILE)
