"""A few of a run's questions with small photos and summaries, kept so that the report needs no data."""

from typing import Any

from datamodules.files.media import data_url, open_photo
from datamodules.item_prompts import shown_items
from datamodules.task import Task

QUESTIONS = 8
ITEMS = 20
SIDE = 128


def gallery(task: Task) -> list[dict[str, Any]]:
    """Only photos that are at hand are shown. None is fetched for this."""
    catalogue = task.catalogue

    def shown(id_: str) -> dict[str, Any]:
        (item,) = catalogue.rows([id_])
        photos = [open_photo(path, SIDE) for path in catalogue.photos.present([item]).values()]
        return {
            "id": id_,
            "title": catalogue.titles[item],
            "photo": next(map(data_url, filter(None, photos)), None),
            "summary": catalogue.texts.get("summary", {}).get(item),
        }

    questions = []
    for example in task.test.take(range(0, len(task.test), max(1, len(task.test) // QUESTIONS))[:QUESTIONS]):
        context, candidates = shown_items(task.settings, example).values()
        # A question about the whole catalogue lists no candidates, so its target stands alone.
        candidates = candidates or [example.target]
        candidates = [id_ for place, id_ in enumerate(candidates) if place < ITEMS or id_ == example.target]
        rows = {"context": list(map(shown, context[-ITEMS:])), "candidates": list(map(shown, candidates))}
        questions.append({"id": example.id, "target": example.target, **rows})
    return questions
