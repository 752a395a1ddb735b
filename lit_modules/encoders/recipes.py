"""The model, the rates and the number of epochs that suit a task, for whichever of them the user leaves open."""

import math
from typing import Any, NamedTuple

import regex

from datamodules.task import Task
from datamodules.text import flat_text
from lit_modules.classic.schema import Schema, Sides
from lit_modules.classic.spans import spans_of
from lit_modules.encoders.settings import EncoderSettings


class Recipe(NamedTuple):
    model: str
    multilingual_model: str
    learning_rate: float
    head_learning_rate: float
    epochs: int
    min_steps: int
    """A small table gets more epochs, since a new head learns nothing in a dozen steps."""
    frozen_share: float = 0.0


SENTENCE_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
RELEVANCE_MODELS = ("cross-encoder/ms-marco-MiniLM-L6-v2", "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1")
PAIRS = Recipe(*RELEVANCE_MODELS, learning_rate=1e-4, head_learning_rate=2e-3, epochs=2, min_steps=45, frozen_share=0.5)
"""A relevance model already knows how to compare, and training all its layers on noisy labels spoils that."""
TEXTS = Recipe(*SENTENCE_MODELS, learning_rate=1e-4, head_learning_rate=5e-3, epochs=3, min_steps=100)
SPANS = Recipe(*SENTENCE_MODELS, learning_rate=2e-4, head_learning_rate=5e-3, epochs=3, min_steps=240)
MAX_EPOCHS = 20
SEARCHED_RATES = [2e-5, 6e-5, 2e-4]
"""Large encoders diverge at the rates that small ones need."""

ENGLISH_LOCALES = ("us", "uk", "gb", "en")
FOREIGN_LETTER = regex.compile(r"[\p{L}--[a-zA-Z]]", regex.V1)
MIN_FOREIGN_SHARE = 0.15
SAMPLE_ROWS = 1000


def recipe_for(schema: Schema) -> Recipe:
    if spans_of(schema):
        return SPANS
    return PAIRS if Sides.named(schema.fields) else TEXTS


def is_english(task: Task) -> bool:
    """Goes by the locale, and by the share of training rows that hold a letter which English lacks."""
    if regex.split("[-_]", task.settings.locale)[0] not in ENGLISH_LOCALES:
        return False
    examples = task.train.take(range(min(SAMPLE_ROWS, len(task.train))))
    texts = (" ".join(flat_text(row.fields.get(name, "")) for name in task.settings.prompt.fields) for row in examples)
    return sum(bool(FOREIGN_LETTER.search(text)) for text in texts) <= MIN_FOREIGN_SHARE * len(examples)


def open_settings(settings: EncoderSettings, task: Task) -> dict[str, Any]:
    """Gives a value for each setting that is null. A model that has no recipe also gets a search for its rate."""
    recipe = recipe_for(Schema.of(task.settings))
    model = settings.model or (recipe.model if is_english(task) else recipe.multilingual_model)
    steps_per_epoch = max(1, math.ceil(len(task.train) / settings.batch_size))
    epochs = min(MAX_EPOCHS, max(recipe.epochs, math.ceil(recipe.min_steps / steps_per_epoch)))
    is_known = model in (recipe.model, recipe.multilingual_model)
    values: dict[str, Any] = {
        "model": model,
        "epochs": settings.epochs or epochs,
        "learning_rate": settings.learning_rate or (recipe.learning_rate if is_known else SEARCHED_RATES[1]),
        "head_learning_rate": settings.head_learning_rate or recipe.head_learning_rate,
    }
    if settings.frozen_share is None:
        values["frozen_share"] = recipe.frozen_share if is_known else 0.0
    if not (is_known or settings.learning_rate or settings.search.learning_rate) and len(task.validation):
        values["search"] = settings.search.model_copy(update={"learning_rate": SEARCHED_RATES})
    return values
