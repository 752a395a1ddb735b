"""From settings to checkpoints: each stage and each point of a search is trained once."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path

from filelock import FileLock

from benchmarks.console import note
from benchmarks.runs.fit import fit
from datamodules import seen
from datamodules.errors import UserError
from datamodules.files.cache import atomic, cache_folder
from datamodules.hashing import digest
from datamodules.module import ShopDataModule
from lit_modules import world
from lit_modules.adapters.card import FILE, PROMPT_KEYS, Base, Card, read_card, weights_hash
from lit_modules.features.summaries import wanted_fields
from lit_modules.learner import Learner
from lit_modules.pretrained import Pretrained
from lit_modules.settings import SystemSettings


def planned_cards(system: Learner, data: ShopDataModule, base: Pretrained | None) -> list[Card]:
    """One for each stage."""
    settings, cards, more = system.settings, list[Card](), dict[str, object]()
    if settings.keeps_best:
        if not any(len(task.validation) for task in data.tasks.values()):
            raise UserError(
                "Choosing an epoch needs validation examples. Raise validation_size, or set keep_epoch=last."
            )
        more["validation"] = {name: task.validation.fingerprint() for name, task in data.tasks.items()}
    for name, task in data.tasks.items():
        if any(wanted_fields(task).values()):
            summaries = settings.summaries.hashed(exclude={"api"})
            more |= {
                "summaries": summaries,
                f"texts/{name}": digest([task.catalogue.texts.get(key) for key in ("summary", "title_summary")]),
            }
    for recipe in system.recipes():
        cards.append(
            Card(
                method=settings.method,
                base=Base(model=base.name, revision=base.revision) if base else Base(model=""),
                prompts={name: task.settings.hashed(include=PROMPT_KEYS) for name, task in data.tasks.items()},
                examples={name: task.summary()["train"] for name, task in data.tasks.items()},
                splits={name: task.settings.split for name, task in data.tasks.items() if task.has_items},
                split_seed=settings.split_seed,
                training=recipe | more,
                parents=[card.folder().name for card in cards[-1:]],
            )
        )
    return cards


def resume_file(card: Card) -> Path:
    return Path(f"{card.folder()}.resume")


def train_once(system: Learner, data: ShopDataModule, cards: Sequence[Card]) -> Card:
    """Leave `system` with the weights of the last card's checkpoint, training only the stages that nobody has."""
    *earlier, card = cards
    folder = card.folder()
    with nullcontext() if world.rank() else FileLock(cache_folder("locks") / digest(str(folder))):
        if stored := world.from_first(lambda: _stored(folder)):
            note(f"Using the checkpoint {folder}")
            system.restore(folder)
            return stored
        parent, state = train_once(system, data, earlier) if earlier else None, resume_file(card)
        system.enter(len(earlier))
        card = card.model_copy(update={**fit(system, data, state), "features": system.features()})
        card.seen = {name: seen.packed(task.learnt_from()) for name, task in data.tasks.items()}
        if parent:
            done = parent.history[-1]["step"]
            card.history = [*parent.history, *({**row, "step": done + row["step"], "stage": 2} for row in card.history)]
            card.fit_seconds += parent.fit_seconds
            card.peak_memory_mb = max(card.peak_memory_mb, parent.peak_memory_mb)
        return world.from_first(lambda: _store(system, card))


def _stored(folder: Path) -> Card | None:
    if not folder.exists():
        return None
    if not (folder / FILE).exists():
        raise UserError(f"{folder} has lost its {FILE}. Delete the folder to train again.")
    if (card := read_card(folder)).weights not in (None, weights_hash(folder)):
        raise UserError(f"The weights in {folder} are damaged or were changed. Delete the folder to train again.")
    return card


def _store(system: Learner, card: Card) -> Card:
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


def search_points(settings: SystemSettings) -> list[dict[str, float]]:
    choices = {key: values for key, values in settings.search.model_dump().items() if values}
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())] if choices else []


def best_of_search(settings: SystemSettings, train: Callable[[SystemSettings], Card]) -> Card:
    """The card that scores best on validation. Its cost is that of the whole search."""
    cards = []
    for point in search_points(settings):
        note("Trying " + ", ".join(f"{key} {value:g}" for key, value in point.items()))
        cards.append(train(settings.model_copy(update={**point, "keep_epoch": "best"})))
    best = max(cards, key=lambda card: card.validation_score or 0)
    return best.model_copy(update={"fit_seconds": sum(card.fit_seconds for card in cards)})
