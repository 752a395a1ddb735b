"""An example, and a split of them that stays on disk."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.hashing import digest

if TYPE_CHECKING:
    from datasets import Dataset

Fields = dict[str, Any]


@dataclass(frozen=True)
class Example:
    task: str
    id: str
    group: str
    """What it shares with other examples, such as its query. Splits and intervals keep groups whole."""
    fields: Fields
    items: list[str]
    target: Any


class Examples:
    """A memory-mapped `datasets.Dataset` whose rows are examples."""

    def __init__(self, dataset: "Dataset") -> None:
        self.dataset = dataset

    @classmethod
    def open(cls, path: Path) -> "Examples":
        from datasets import Dataset

        return cls(Dataset.from_file(str(path)))

    @staticmethod
    def write(examples: Iterable[Example], path: Path) -> None:
        from datasets import Features, Value
        from datasets.arrow_writer import ArrowWriter

        features = Features({column: Value("string") for column in ("id", "group", "digest", "example")})
        with ArrowWriter(features=features, path=str(path)) as writer:
            for example in examples:
                text = json.dumps(vars(example))
                writer.write({"id": example.id, "group": example.group, "digest": digest(text), "example": text})
            writer.finalize()

    def pick(self, ids: Iterable[str]) -> "Examples":
        position = {id_: row for row, id_ in enumerate(self.column("id"))}
        return Examples(self.dataset.select([position[id_] for id_ in ids], keep_in_memory=True))

    def column(self, name: str) -> list[str]:
        return self.dataset.select_columns(name)[:][name] if len(self) else []

    def take(self, rows: Sequence[int]) -> list[Example]:
        return [Example(**json.loads(text)) for text in self.dataset[list(rows)]["example"]] if rows else []

    def fingerprint(self) -> str:
        return digest(self.column("digest"))

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Example]:
        for start in range(0, len(self), 1000):
            yield from self.take(range(start, min(start + 1000, len(self))))
