"""The items of a bundle or reranking task, and what training may know about them."""

import html
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import regex
from scipy.sparse import csr_array

from datamodules.errors import UserError
from datamodules.files.media import MediaFiles
from datamodules.hashing import digest, digest_files, stable_hash
from datamodules.prompts import MARK
from datamodules.purchases import Purchases

LONGEST_TITLE = 256
WORD = regex.compile(r"[\p{L}\p{N}\p{M}]+")
UNSPACED = regex.compile(r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]+)")


def clean_title(text: object) -> str:
    whole = str(text or "").encode(errors="replace").decode()  # JSON may hold half of an emoji.
    return " ".join(html.unescape(whole).replace(MARK, " ").split())[:LONGEST_TITLE].strip()


def title_key(title: str) -> str:
    """Equal for titles that differ only in letter case, punctuation or spacing."""
    return " ".join(WORD.findall(unicodedata.normalize("NFKC", title).casefold())) or title


def terms(title: str) -> list[str]:
    """Words, and for scripts without spaces, characters and their pairs."""
    found: list[str] = []
    for number, text in enumerate(UNSPACED.split(title_key(title))):
        found += [*text, *map("".join, pairwise(text))] if number % 2 else text.split()
    return found


def incidence(starts: np.ndarray, items: np.ndarray, count: int) -> csr_array:
    """A row per basket, with a 1 for each of its items."""
    matrix = csr_array((np.ones(len(items), dtype=bool), items, starts), shape=(len(starts) - 1, count), copy=True)
    matrix.sum_duplicates()
    return matrix.astype(np.float32)


def incidence_of(baskets: Sequence[np.ndarray], count: int) -> csr_array:
    starts = np.cumsum([0, *map(len, baskets)])
    return incidence(starts, np.concatenate([np.zeros(0, dtype=np.int32), *baskets]), count)


@dataclass(eq=False)
class Catalogue:
    ids: list[str]
    titles: list[str]
    photos: MediaFiles
    sounds: MediaFiles
    baskets: csr_array
    """The training bundles, or each user's purchases before the last."""
    basket_names: list[str]
    """The group of each basket's training questions."""
    histories: bool
    sequences: Purchases | None = None
    """For histories: the baskets' purchases in their sequence."""
    cold: bool = False
    """Whether the held-out questions are all about items that no training basket holds."""
    repeats: bool = False
    """Whether a question's answer may be one of its given items."""
    users: Callable[[], csr_array] | None = None
    """Reads user-item rows that are not the baskets themselves."""
    users_file: Path | None = None
    users_own_bundles: Callable[[], bool] | None = None
    """Tells whether most test bundles lie whole among one user's items, as when each is somebody's order."""
    tensors: dict[str, Path] = field(default_factory=dict)
    """Vectors that the publisher supplies, by modality."""
    texts: dict[str, dict[int, str]] = field(default_factory=dict)
    """What feature steps add: by prompt field, each item's summary or the path of its photo."""

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {id_: number for number, id_ in enumerate(self.ids)}

    def rows(self, ids: Iterable[str]) -> list[int]:
        try:
            return [self.numbers[id_] for id_ in ids]
        except KeyError as error:
            raise UserError(f"The catalogue has no item {error}. Mend the id, or add the item.") from error

    @cached_property
    def basket_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.basket_names)}

    @cached_property
    def purchases(self) -> Purchases:
        return Purchases.of_bundles(self.baskets) if self.sequences is None else self.sequences

    @cached_property
    def tie_order(self) -> np.ndarray:
        """The items by a hash of their titles, which breaks ties in a ranking of the whole catalogue."""
        return np.argsort([stable_hash(title, 0) for title in self.titles], kind="stable")

    @cached_property
    def popularity(self) -> np.ndarray:
        return np.bincount(self.baskets.indices, minlength=len(self.ids))

    @cached_property
    def tfidf(self) -> csr_array:
        """A row of unit length per title."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        # The extra term keeps the vocabulary from being empty.
        return csr_array(TfidfVectorizer(analyzer=terms, dtype=np.float32).fit_transform([*self.titles, "x"]))[:-1]

    def baskets_without(self, questions: Iterable[tuple[str, str]]) -> csr_array:
        """The baskets less what would give away these groups' targets: a whole bundle, or one purchase."""
        known = [(self.basket_numbers[group], target) for group, target in questions if group in self.basket_numbers]
        baskets = [basket for basket, _ in known]
        targets = self.rows(target for _, target in known)
        kept = self.baskets.copy()
        count = len(self.ids)
        owners = np.repeat(np.arange(kept.shape[0]), np.diff(kept.indptr))
        if self.histories:
            kept.data[np.isin(owners * count + kept.indices, np.array(baskets, dtype=int) * count + targets)] = 0
        else:
            kept.data[np.isin(owners, baskets)] = 0
        kept.eliminate_zeros()
        return kept

    @cached_property
    def fingerprint(self) -> str:
        files = [*self.tensors.values(), *filter(None, [self.users_file])]
        graph = [self.baskets.indptr.tolist(), self.baskets.indices.tolist()]
        return digest([self.ids, self.titles, graph, digest_files(files), self.photos.sizes(), self.sounds.sizes()])
