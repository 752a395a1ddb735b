"""From settings to checkpoints: each stage and each point of a search is trained once."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import product
from pathlib import Path

from filelock import FileLock

from benchmarks.console import note
from benchmarks.migrate import is_same_checkpoint
from benchmarks.runs.fit import fit
from benchmarks.runs.watchers import Watchers
from benchmarks.settings import RunSettings
from datamodules import seen
from datamodules.classes import code_hash
from datamodules.errors import UserError
from datamodules.files.cache import atomic, cache_folder
from datamodules.hashing import digest
from datamodules.module import ShopDataModule
from datamodules.section import Use
from lit_modules import distributed
from lit_modules.adapters.card import FILE, Base, Card, read_card, weights_hash
from lit_modules.pretrained import Pretrained
from lit_modules.settings import TrainingSettings
from lit_modules.trainable import Trainable


def planned_cards(system: Trainable, data: ShopDataModule, base: Pretrained | None) -> list[Card]:
    """Gives a card for each stage."""
    settings = system.settings
    tasks = data.tasks
    inputs: dict[str, object] = {"code": code_hash(type(system))}
    if system.chooses_on_validation:
        inputs["validation"] = {name: task.validation.fingerprint() for name, task in tasks.items()}
        inputs["headline"] = {name: task.settings.metrics[0] for name, task in tasks.items()}
    prompts = {
        name: task.settings.values_for(Use.WEIGHTS, settings.conditions([task.settings]))
        for name, task in tasks.items()
    }
    cards: list[Card] = []
    for hyperparameters in system.stage_hyperparameters():
        card = Card(
            method=settings.method,
            kind=settings.kind,
            base=Base(model=base.name, revision=base.revision) if base else Base(model=""),
            prompts=prompts,
            examples={name: task.summary()["train"] for name, task in tasks.items()},
            splits={name: task.settings.split for name, task in tasks.items() if task.has_items},
            split_seed=settings.split_seed,
            training=hyperparameters | inputs,
            parents=[parent.folder().name for parent in cards[-1:]],
        )
        cards.append(card if card.folder().exists() else _released_twin(card, system) or card)
    return cards


def _released_twin(card: Card, system: Trainable) -> Card | None:
    """Gives the card under which release 0.2 stored the same weights."""
    planned = card.folder()
    for folder in sorted(planned.parent.glob(f"{planned.name.rpartition('-')[0]}-*/")):
        with suppress(UserError):
            stored = read_card(folder)
            if not stored.seen and stored.folder() == folder and is_same_checkpoint(stored, card, system.settings):
                return stored
    return None


def resume_file(card: Card) -> Path:
    return Path(f"{card.folder()}.resume")


def train_once(system: Trainable, data: ShopDataModule, cards: Sequence[Card], watchers: Watchers) -> Card:
    """Leaves `system` with the weights of the last card's checkpoint, and trains only the stages that nobody has."""
    *earlier, card = cards
    folder = card.folder()
    with nullcontext() if distributed.rank() else FileLock(cache_folder("locks") / digest(str(folder))):
        if stored := distributed.broadcast(lambda: _stored(folder)):
            note(f"Using the checkpoint {folder}")
            system.load_weights(folder)
            return stored
        parent = train_once(system, data, earlier, watchers) if earlier else None
        system.set_stage(len(earlier))
        card = card.model_copy(update={**fit(system, data, resume_file(card), watchers), "features": system.features()})
        card.seen = {name: seen.packed(task.learnt_from()) for name, task in data.tasks.items()}
        if parent:
            done = parent.history[-1]["step"]
            card.history = [*parent.history, *({**row, "step": done + row["step"], "stage": 2} for row in card.history)]
            card.fit_seconds += parent.fit_seconds
            card.peak_memory_mb = max(card.peak_memory_mb, parent.peak_memory_mb)
        return distributed.broadcast(lambda: _store(system, card))


def _stored(folder: Path) -> Card | None:
    if not folder.exists():
        return None
    if not (folder / FILE).exists():
        raise UserError(f"{folder} has lost its {FILE}. Delete the folder to train again.")
    if (card := read_card(folder)).weights not in (None, weights_hash(folder)):
        raise UserError(f"The weights in {folder} are damaged or were changed. Delete the folder to train again.")
    return card


def _store(system: Trainable, card: Card) -> Card:
    folder = card.folder()
    # A run with another cache, and so with other locks, may have finished the same training first.
    if not folder.exists():
        with atomic(folder) as draft:
            draft.mkdir()
            system.save(draft)
            card.weights = weights_hash(draft)
            card.write(draft)
    resume_file(card).unlink(missing_ok=True)
    return card


def search_points(settings: RunSettings) -> list[dict[str, float]]:
    grid = settings.search.model_dump() if isinstance(settings, TrainingSettings) else {}
    choices = {key: values for key, values in grid.items() if values}
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())] if choices else []


def best_of_search(settings: RunSettings, train: Callable[[RunSettings], Card]) -> Card:
    """Gives the card that scores best on validation. Its cost is that of the whole search."""
    cards = []
    for point in search_points(settings):
        note("Trying " + ", ".join(f"{key} {value:g}" for key, value in point.items()))
        cards.append(train(settings.model_copy(update={**point, "keep_epoch": "best"})))
    best = max(cards, key=lambda card: card.validation_score or 0)
    return best.model_copy(update={"fit_seconds": sum(card.fit_seconds for card in cards)})
