"""The training examples that are most like a question, to be shown as its worked examples."""

from collections.abc import Sequence

import numpy as np

from datamodules.examples import Example, Examples
from datamodules.text import flat_text, tokens, visible

POOL_ROWS = 20_000


class Neighbours:
    """Ranks by the TF-IDF cosine of the fields that the prompt shows."""

    def __init__(self, examples: Examples, fields: Sequence[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self.examples = examples
        self.fields = fields
        self._vectorizer = TfidfVectorizer(analyzer=self._terms, sublinear_tf=True)
        self._by_term = self._vectorizer.fit_transform(examples).T.tocsr()

    def _terms(self, example: Example) -> list[str]:
        """The empty term keeps the vocabulary from being empty."""
        return ["", *tokens(visible(" ".join(flat_text(example.fields.get(name, "")) for name in self.fields)))]

    def nearest(self, example: Example, count: int) -> list[Example]:
        """Gives the nearest last, so that it stands next to the question."""
        cosines = (self._vectorizer.transform([example]) @ self._by_term).toarray()[0]
        return self.examples.take(np.argsort(-cosines, kind="stable")[:count][::-1].tolist())
