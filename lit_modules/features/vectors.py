"""Each item's vectors by modality: supplied, or else computed once and cached."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from datamodules.catalogue import Catalogue
from datamodules.errors import UserError
from datamodules.files.cache import cached
from datamodules.files.tensors import read_vectors
from datamodules.hashing import digest_file, stable_hash
from datamodules.task import Task
from lit_modules.features import encoders, lightgcn
from lit_modules.hardware import dtype_of
from lit_modules.pretrained import locate
from lit_modules.settings import ItemVectorSettings

FILE = "vectors.safetensors"
GRAPHS = ("ui", "bi")
NAMES = {"media": "media", "title": "title", "ui": "user-item", "bi": "bundle-item"}


def available(task: Task, settings: ItemVectorSettings, wanted: Iterable[str]) -> list[str]:
    """Those of the modalities that the data can give at all."""
    catalogue = task.catalogue
    supplied = catalogue.tensors if settings.features.supplied else {}
    has = {
        "title": True,
        "media": bool(catalogue.photos or catalogue.sounds),
        "ui": catalogue.histories or bool(catalogue.users_file and catalogue.users_file.stat().st_size),
        "bi": not catalogue.histories and task.settings.split != "cold",  # No cold item has a training bundle.
    }
    names = [name for name in NAMES if name in wanted and (has[name] or name in supplied)]
    may_leak = "ui" in names and not settings.features.owners
    if may_leak and catalogue.users_own_bundles and catalogue.users_own_bundles():
        task.source.counts["user-item files left out, since their users own most test bundles"] = 1
        names.remove("ui")
    return names


def check_files(task: Task, settings: ItemVectorSettings, wanted: Iterable[str]) -> None:
    """Before any training, and not only once a later stage needs them."""
    catalogue = task.catalogue
    for name in available(task, settings, wanted):
        if settings.features.supplied and name in catalogue.tensors:
            read_vectors(catalogue.tensors[name], len(catalogue.ids))
        elif name == "ui" and catalogue.users:
            catalogue.users()


def vector_inputs(task: Task, settings: ItemVectorSettings, wanted: Iterable[str]) -> dict[str, str]:
    """Gives a fingerprint of the files and the encoders that the wanted vectors are computed from."""
    catalogue = task.catalogue
    features = settings.features
    names = set(available(task, settings, wanted)) - (catalogue.tensors.keys() if features.supplied else set())
    inputs = {"title": locate(features.text_encoder).revision} if "title" in names else {}
    for files, model in ((catalogue.sounds, features.audio_encoder), (catalogue.photos, features.image_encoder)):
        if "media" in names and files:
            inputs["media"] = f"{locate(model).revision}/{files.contents(range(len(catalogue.ids)))}"
    return inputs


def _cached(key: Any, compute: Callable[[], Tensor]) -> Tensor:
    with torch.random.fork_rng(devices=[]):  # What is drawn next must not depend on whether this was cached.
        return load_file(cached("vectors", key, lambda path: save_file({"rows": compute().contiguous()}, path)))["rows"]


def _encoded(
    encode: Any, model: str, settings: ItemVectorSettings, sources: Sequence[Any], contents: list[str]
) -> Tensor:
    pretrained = locate(model)
    key = [encode.__name__, pretrained.revision, dtype_of(settings), contents]
    return _cached(key, lambda: encode(pretrained, settings, sources))


def _media(catalogue: Catalogue, settings: ItemVectorSettings) -> Tensor:
    count = len(catalogue.ids)
    features = settings.features
    for files, encode, model in (
        (catalogue.photos, encoders.photo_vectors, features.image_encoder),
        (catalogue.sounds, encoders.sound_vectors, features.audio_encoder),
    ):
        if paths := files.gather(range(count)):
            encoded = _encoded(encode, model, settings, list(paths.values()), list(map(digest_file, paths.values())))
            return torch.zeros(count, encoded.shape[1]).index_copy_(0, torch.tensor(list(paths)), encoded)
    return torch.zeros(count, 0)


def _graph(task: Task, settings: ItemVectorSettings, name: str, rows: int | None) -> Tensor:
    catalogue = task.catalogue
    if name == "ui" and catalogue.users:
        graph = catalogue.users()
    else:
        # Vectors that had seen a training question's answer would give it away in training, and never in a test.
        asked = [(example.group, example.target) for example in islice(task.train, rows)]
        graph = catalogue.baskets_without([*asked, *task.validation_targets()])
    edges = [xxhash.xxh3_64_hexdigest(part.astype(np.int64).data) for part in (graph.indptr, graph.indices)]
    key = ["lightgcn", graph.shape, edges, settings.features.graph.model_dump()]
    return _cached(key, lambda: lightgcn.item_vectors(graph, settings))


def computed(task: Task, settings: ItemVectorSettings, name: str, rows: int | None = None) -> Tensor:
    """For a stage that learns from the first `rows` training questions."""
    catalogue = task.catalogue
    if settings.features.supplied and name in catalogue.tensors:
        return read_vectors(catalogue.tensors[name], len(catalogue.ids))
    if name == "title":
        return _encoded(
            encoders.title_vectors, settings.features.text_encoder, settings, catalogue.titles, catalogue.titles
        )
    return _media(catalogue, settings) if name == "media" else _graph(task, settings, name, rows)


def item_keys(catalogue: Catalogue) -> Tensor:
    """With the title, since the ids of a bundle folder are only row numbers."""
    return torch.tensor(
        [stable_hash(f"{id_}/{title}", 0) for id_, title in zip(catalogue.ids, catalogue.titles, strict=True)]
    )


class ItemVectors(nn.Module):
    """A table per modality. A row of zeros is a missing vector."""

    def __init__(self, task: Task, tables: dict[str, Tensor], wanted: Iterable[str]) -> None:
        super().__init__()
        self.catalogue = task.catalogue
        self.widths = {name: table.shape[1] for name, table in tables.items()}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)
        self.report(task, wanted, tables)

    @staticmethod
    def report(task: Task, wanted: Iterable[str], tables: dict[str, Tensor]) -> None:
        catalogue = task.catalogue
        for name in (name for name in NAMES if name in wanted and not (name == "bi" and catalogue.histories)):
            present = int(tables[name].any(1).sum()) if name in tables else 0
            task.source.counts[f"items masked for lack of a {NAMES[name]} vector"] = len(catalogue.ids) - present

    @classmethod
    def of(
        cls, task: Task, settings: ItemVectorSettings, wanted: Sequence[str], rows: int | None = None
    ) -> "ItemVectors":
        tables = {name: computed(task, settings, name, rows) for name in available(task, settings, wanted)}
        return cls(task, {name: table for name, table in tables.items() if table.any()}, wanted)

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)

    def save(self, folder: Path) -> None:
        """Fitted vectors cannot be had again, so they are stored. Of the others, only the width is."""
        tables = {name: self[name][: None if name in GRAPHS else 0].cpu().contiguous() for name in self.widths}
        save_file({"keys": item_keys(self.catalogue), **tables}, folder / FILE)

    @classmethod
    def restored(cls, folder: Path, task: Task, settings: ItemVectorSettings, wanted: Sequence[str]) -> "ItemVectors":
        stored = read_weights(folder / FILE)
        row_of = {key: row for row, key in enumerate(stored.pop("keys").tolist())}
        rows = torch.tensor([row_of.get(key, -1) for key in item_keys(task.catalogue).tolist()])
        tables = {}
        for name in (name for name in NAMES if name in stored):
            if name in GRAPHS:
                tables[name] = stored[name][rows] * (rows >= 0)[:, None]
                continue
            width = stored[name].shape[1]
            table = computed(task, settings, name)
            if table.shape[1] not in (0, width):
                raise UserError(
                    f"{folder} was trained on {name} vectors of width {width}, and these have {table.shape[1]}. "
                    "Use the data and the encoder that it was trained with."
                )
            tables[name] = table if table.shape[1] else torch.zeros(len(rows), width)
        return cls(task, tables, wanted)


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except Exception as error:  # safetensors has a class of its own.
        raise UserError(f"{path} is missing or damaged. Restore it, or delete its folder to train again.") from error


def load_weights(module: nn.Module, path: Path) -> None:
    try:
        module.load_state_dict(read_weights(path))
    except RuntimeError as error:
        raise UserError(f"The weights in {path} do not fit these settings. Use those of its card.json.") from error
