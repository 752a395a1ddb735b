"""What a prompt needs of items beyond their titles: usable photos, and summaries that are written once."""

import gc
import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.files.cache import look_up, store
from datamodules.files.media import open_photo
from datamodules.hashing import digest_file
from datamodules.item_prompts import FROM_PHOTO, shown_items
from datamodules.prompts import MARK, Part, Prompt, Slot, fields_in, filled
from datamodules.task import Task
from lit_modules.engine.kernels import without_cudnn_attention
from lit_modules.hardware import dtype_of
from lit_modules.pretrained import locate
from lit_modules.settings import LanguageModelSettings
from lit_modules.system import Progress

BATCH = 64
Question = tuple[str, Path | None]


def wanted_fields(task: Task) -> dict[str, set[str]]:
    """By item template, the fields that need a step."""
    templates = {kind: getattr(task.settings.prompt, kind) for kind in ("item", "candidate") if task.has_items}
    return {kind: fields_in(template) & {*FROM_PHOTO, "title_summary"} for kind, template in templates.items()}


def shows_photos(task: Task) -> bool:
    return any("photo" in fields for fields in wanted_fields(task).values())


def no_photos(task: Task, method: str) -> UserError:
    return UserError(
        f"'{method}' needs photos, and no item of {task.source.path} has a usable one. "
        "Pass their folder to --photos, or use --method title-only or per-candidate."
    )


class Summariser:
    """Loads its model only if something is not cached."""

    def __init__(self, settings: LanguageModelSettings, system_class: Any) -> None:
        """`system_class` is the language model that writes the summaries."""
        self.system_class = system_class
        summaries = settings.summaries
        if summaries.model or summaries.api:
            settings = settings.model_copy(update={"api": summaries.api, "revision": None})
            model = summaries.model or settings.endpoint.model or settings.model
            settings = settings.model_copy(update={"model": model})
        self.settings = settings.model_copy(update={"max_length": max(settings.max_length, 4096)})
        self.pretrained = None if settings.api else locate(settings.model, settings.revision)
        self.written = 0

    @cached_property
    def identity(self) -> list[Any]:
        settings = self.settings
        if self.pretrained:
            model = [self.pretrained.revision, dtype_of(settings), settings.load_in_8bit, settings.split_photos]
        else:
            model = [settings.model, settings.endpoint.url, settings.endpoint.params]
        return [model, settings.summaries.max_new_tokens]

    @cached_property
    def system(self) -> Any:
        system = self.system_class("summaries", self.settings, {})
        system.load(self.pretrained)
        system.optimize_for_inference()
        return system

    def unload(self) -> None:
        """Make room for the ranker. A model's parts refer to each other, so only the collector frees it."""
        if self.pretrained and "system" in vars(self):
            del self.system
            gc.collect()
            torch.cuda.empty_cache()

    def summaries(self, questions: dict[int, Question], progress: Progress) -> Iterator[tuple[int, str, float]]:
        """Each item's answer to its question about its photo, and the seconds that it once took."""
        keys = {item: (text, photo and digest_file(photo)) for item, (text, photo) in questions.items()}
        found = {key: look_up("summaries", [self.identity, key]) for key in keys.values()}
        missing = list({key: questions[item] for item, key in keys.items() if not found[key]}.items())
        for start in range(0, len(missing), BATCH):
            progress(start, len(missing))
            system = self.system
            batch = missing[start : start + BATCH]
            clock = time.perf_counter()
            prompts = [summary_prompt(*question) for _, question in batch]
            with without_cudnn_attention():
                texts = system.reply(prompts, self.settings.summaries.max_new_tokens)
            seconds = (time.perf_counter() - clock) / len(batch)
            for (key, _), text in zip(batch, texts, strict=True):
                found[key] = store(
                    "summaries", [self.identity, key], partial(Path.write_text, data=json.dumps([text, seconds]))
                )
            self.written += len(batch)
        sharing = Counter(keys.values())  # Items with one photo paid for one summary.
        for item, key in keys.items():
            text, seconds = json.loads(Path(found[key] or "").read_bytes())
            yield item, " ".join(text.replace(MARK, " ").split()), seconds / sharing[key]


def summary_prompt(text: str, photo: Path | None) -> Prompt:
    shown = (Part.of(Slot("photo", str(photo))),) if photo else ()
    return Prompt("", ((*shown, Part(text)),), (), "Answer:")


def needed_items(task: Task, examples: Iterable[Example]) -> dict[str, list[int]]:
    """By field, the items that some prompt shows with it."""
    wanted = wanted_fields(task)
    needed = dict[str, set[str]]()
    for example in examples if any(wanted.values()) else ():
        for kind, ids in shown_items(task.settings, example).items():
            for name in wanted[kind]:
                needed.setdefault(name, set()).update(ids)
    return {name: sorted(task.catalogue.rows(ids)) for name, ids in needed.items()}


class ItemSteps:
    """Fills a catalogue's `texts`."""

    def __init__(self, settings: LanguageModelSettings, system_class: Any, progress: Progress | None = None) -> None:
        self.settings = settings
        self.system_class = system_class
        self.progress = progress or (lambda done, total: None)

    @cached_property
    def summariser(self) -> Summariser:
        return Summariser(self.settings, self.system_class)

    def describe(self, task: Task, examples: Iterable[Example], must_have_photos: bool = True) -> float:
        """Returns the seconds that the summaries took, now or in an earlier run."""
        if not (needed := needed_items(task, examples)):
            return 0.0
        catalogue = task.catalogue
        wording = self.settings.summaries
        pictured = sorted({item for name in FROM_PHOTO for item in needed.get(name, ())})
        paths = _usable(catalogue.photos.gather(pictured))
        if pictured and must_have_photos and not paths:
            raise no_photos(task, self.settings.method)
        task.source.counts["items shown by title alone for lack of a usable photo"] = len(pictured) - len(paths)
        task.set_item_texts("photo", {item: str(path) for item, path in paths.items()})

        def asked(template: str, item: int) -> str:
            return "".join(part.text for part in filled(template, {"title": catalogue.titles[item]}, "summaries"))

        questions: dict[str, dict[int, Question]] = {
            "summary": {
                item: (asked(wording.question, item), paths[item])
                for item in needed.get("summary", ())
                if item in paths
            },
            "title_summary": {
                item: (asked(wording.title_question, item), None) for item in needed.get("title_summary", ())
            },
        }
        total = 0.0
        for name, by_item in questions.items():
            texts = {}
            for item, text, seconds in self.summariser.summaries(by_item, self.progress) if by_item else ():
                texts[item] = text
                total += seconds
            task.set_item_texts(name, texts)
        if count := sum(map(len, questions.values())):
            self.summariser.unload()
            written = self.summariser.written
            self.summariser.written = 0
            task.source.counts |= {"summaries written": written, "summaries reused": count - written}
        return total


def _usable(paths: dict[int, Path]) -> dict[int, Path]:
    with ThreadPoolExecutor(4) as pool:
        opens = list(pool.map(lambda path: open_photo(path, 64) is not None, paths.values()))
    return dict(compress(paths.items(), opens))
