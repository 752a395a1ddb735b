"""A linear tagger: a conditional random field on the spelling of each word and its neighbours."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from scipy import sparse

from datamodules.examples import Example
from datamodules.text import visible
from lit_modules.answer import Answer
from lit_modules.classic.crf import Crf
from lit_modules.classic.features import shards
from lit_modules.classic.schema import Schema
from lit_modules.classic.spans import TagSpans
from lit_modules.classic.tfidf import character_grams, hashed

BUCKETS = 2**22
MAX_WEIGHTS = 2**24
MAX_WORDS = 512
"""Words beyond these are not read."""
MAX_CONTEXT_CHARACTERS = 100
BATCH_SIZE = 64
STEPS = 500
"""A shard is passed over until it has given about so many steps."""
MAX_EPOCHS = 30
LEARNING_RATE = 0.1
DROPOUT = 0.3
THRESHOLD = 0.35
"""F1 gains from a span whose probability is above about half of the F1."""


@lru_cache(2**16)
def _spelling(word: str) -> tuple[str, str, list[str]]:
    """Gives the word's plain form, its shape, such as `Aa-0`, and its features that need no neighbour."""
    plain = visible(word)
    classes = ("0" if sign.isdigit() else "A" if sign.isupper() else "a" if sign.isalpha() else sign for sign in word)
    shape = re.sub(r"(.)\1+", r"\1", "".join(classes))
    features = [f"word={plain}", f"shape={shape}", f"length={min(len(word), 8)}{shape}", f"end={plain[-2:]}"]
    return plain, shape, features + character_grams(plain[:30])


def word_features(words: Sequence[str], context: str) -> Iterator[list[str]]:
    edge = [("", "", list[str]())] * 2
    plain, shapes, spellings = zip(*edge, *map(_spelling, words), *edge, strict=True)
    for place in range(2, len(words) + 2):
        word = plain[place]
        yield [
            *spellings[place],
            *(f"word{offset}={plain[place + offset]}" for offset in (-2, -1, 1, 2)),
            *(f"end{offset}={plain[place + offset][-3:]}" for offset in (-1, 1)),
            f"before={plain[place - 1]} {word}",
            f"after={word} {plain[place + 1]}",
            f"shapes={' '.join(shapes[place - 1 : place + 2])}",
            f"place={min(place - 2, 4)} {min(len(words) + 1 - place, 4)}",
            f"last={word} {place == len(words) + 1}",
            f"context={context}",
            f"context={context} word={word}",
            f"context={context} place={min(place - 2, 8)}",
        ]


class LinearTagger:
    """Trained by Adagrad, a shard at a time. The first shard's most frequent features are the vocabulary."""

    def __init__(self, schema: Schema, spans: TagSpans) -> None:
        self.fields = schema.fields
        self.spans = spans
        self.crf = Crf(len(spans.kinds))
        self.vocabulary = np.zeros(0, np.int64)

    def _words(self, example: Example) -> list[str]:
        return self.spans.words(example)[:MAX_WORDS] or [""]

    def _hashed(self, examples: Sequence[Example]) -> sparse.csr_array:
        """Gives a row per word."""
        rows = (
            features
            for example in examples
            for features in word_features(self._words(example), self.spans.context(example)[:MAX_CONTEXT_CHARACTERS])
        )
        return hashed(rows, BUCKETS)

    def fit(self, examples: Iterable[Example], seed: int) -> None:
        random = np.random.default_rng(seed)
        optimizer = torch.optim.Adagrad(self.crf.parameters(), LEARNING_RATE)
        for number, shard in enumerate(shards(examples, self.fields)):
            features = self._hashed(shard)
            if number == 0:
                buckets, counts = np.unique(features.indices, return_counts=True)
                most = MAX_WEIGHTS // len(self.spans.tags)
                self.vocabulary = np.sort(buckets[np.argsort(-counts, kind="stable")[:most]])
                self.weights = torch.zeros(len(self.vocabulary), len(self.spans.tags))
                squares = torch.zeros_like(self.weights)
            features = features[:, self.vocabulary]
            lengths = np.array([len(self._words(example)) for example in shard])
            words = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
            tags = [self.spans.tag_numbers(example, length) for example, length in zip(shard, lengths, strict=True)]
            batches = math.ceil(len(shard) / BATCH_SIZE)
            # A short last shard must not get more passes than the others.
            if number == 0:
                epochs = min(MAX_EPOCHS, math.ceil(STEPS / batches))
            for _ in range(epochs):
                for batch in np.array_split(random.permutation(len(shard)), batches):
                    inputs = features[np.concatenate([words[row] for row in batch])]
                    inputs.data *= (random.random(inputs.nnz) > DROPOUT) / np.float32(1 - DROPOUT)
                    self._step(inputs, [tags[row] for row in batch], squares)
                    optimizer.step()
                    optimizer.zero_grad()

    @torch.enable_grad()
    def _step(self, inputs: sparse.csr_array, tags: list[list[int]], squares: torch.Tensor) -> None:
        """Updates the weights of the features in `inputs` alone. `squares` sums their squared gradients."""
        used, places = np.unique(inputs.indices, return_inverse=True)
        inputs = sparse.csr_array((inputs.data, places, inputs.indptr), (inputs.shape[0], len(used)))
        rows = torch.from_numpy(used).long()
        weights = self.weights.index_select(0, rows)
        emissions = torch.from_numpy(inputs @ weights.numpy()).requires_grad_()
        self.crf.loss(emissions, list(map(len, tags)), tags).backward()
        assert emissions.grad is not None
        gradient = torch.from_numpy(inputs.T @ emissions.grad.numpy())
        summed = squares.index_select(0, rows).addcmul_(gradient, gradient)
        squares.index_copy_(0, rows, summed)
        self.weights.index_copy_(0, rows, weights.addcdiv_(gradient, summed.add_(0.01).sqrt_(), value=-LEARNING_RATE))

    def emissions(self, examples: Sequence[Example]) -> tuple[torch.Tensor, list[int]]:
        """Gives a line of tag scores per word, and each example's number of lines."""
        scores = self._hashed(examples)[:, self.vocabulary] @ self.weights.numpy()
        return torch.from_numpy(scores), [len(self._words(example)) for example in examples]

    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        found = self.crf.decode(*self.emissions(examples), THRESHOLD)
        return [self.spans.answer(example, spans) for example, spans in zip(examples, found, strict=True)]

    def state(self) -> dict[str, np.ndarray]:
        transitions = self.crf.transitions.detach().numpy()
        return {"vocabulary": self.vocabulary, "weights": self.weights.numpy(), "transitions": transitions}

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        self.vocabulary = state["vocabulary"]
        self.weights = torch.tensor(state["weights"])
        self.crf.load_state_dict({"transitions": torch.tensor(state["transitions"])})
