"""The fields that a prompt about items may use."""

from collections.abc import Callable
from random import Random

from datamodules.catalogue import Catalogue
from datamodules.examples import Example, Fields
from datamodules.formats.items import letters
from datamodules.prompts import Part, Parts, Slot, fields_in, filled
from datamodules.settings import TaskSettings

FROM_PHOTO = {"photo", "summary"}
ItemFields = Callable[[int], Fields]
"""A system's own fields for an item: its `token`, and perhaps another `title`."""


def shown_items(settings: TaskSettings, example: Example) -> dict[str, list[str]]:
    """By item template, the ids that it shows."""
    context = example.fields["context_ids"][-settings.history :] if settings.history else example.fields["context_ids"]
    return {"item": context, "candidate": example.fields["candidate_ids"]}


def item_view(
    settings: TaskSettings, catalogue: Catalogue, example: Example, extra_fields: ItemFields | None, seed: int
) -> Fields:
    def parts(template: str, item: int) -> Parts:
        fields: Fields = {"title": catalogue.titles[item], "token": "", "photo": "", "summary": "", "title_summary": ""}
        fields |= {name: texts[item] for name, texts in catalogue.texts.items() if item in texts}
        if fields["photo"]:
            fields["photo"] = (Part.of(Slot("photo", fields["photo"])),)
        if not all(fields[name] for name in FROM_PHOTO & fields_in(template)):
            template = "{title}{token}"
        return filled(template, fields | (extra_fields(item) if extra_fields else {}), example.task)

    shown = shown_items(settings, example)
    context, candidates = (
        [parts(getattr(settings.prompt, kind), item) for item in catalogue.rows(ids)] for kind, ids in shown.items()
    )
    if seed and settings.format.kind == "ranking":
        Random(f"{seed}/{example.id}").shuffle(candidates)
    lettered = any("letter" in fields_in(line) for line in settings.prompt.input)
    return {
        "context": context,
        "number": [(Part(str(number + 1)),) for number in range(len(context))],
        "earlier": context[:-1],
        "last": context[-1:],
        "last_title": example.fields["context"][-1:],
        "candidates": candidates,
        "letter": [(Part(letter),) for letter in letters(len(candidates) * lettered)],
        "count": (Part(str(len(candidates))),),
    }
