"""A linear model of the evidence, fitted with a softmax over each question's candidates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import minimize

from datamodules.catalogue import Catalogue
from datamodules.purchases import Purchases
from datamodules.whole_catalogue import best_items
from lit_modules.recommenders.evidence import Columns, Evidence, blocks, periods_of
from lit_modules.recommenders.questions import Question, folds
from lit_modules.recommenders.softmax import CandidateSoftmax

MAX_QUESTIONS = 2000
"""More would hardly move a few dozen coefficients."""
MAX_FOLDS = 5
PENALTY = 1.0
"""The weight of the squared coefficients of standardised features, beside the summed loss."""
NEGATIVES = 100
"""Against the whole catalogue, a training question gets so many random items, and so many of the best."""
SCORE_CELLS = 2**22


@dataclass(frozen=True)
class LinearModel:
    coefficients: dict[str, float]

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "LinearModel":
        return cls({name: float(value) for name, value in stored.items()})

    def of_columns(self, columns: Columns) -> np.ndarray:
        return np.sum([self.coefficients.get(name, 0) * values for name, values in columns.items()], axis=0)

    def of_catalogue(self, evidence: Evidence, questions: Sequence[Question]) -> np.ndarray:
        """Gives a row per question, with the score of every item."""
        scores = np.zeros((len(questions), len(evidence.counts)), dtype=np.float32)
        scores += self.of_columns(evidence.priors)
        for name, table in evidence.trends.items():
            scores += self.coefficients.get(name, 0) * table[periods_of(questions)]
        for name, signal, views in evidence.weighted(questions):
            coefficients = np.array([self.coefficients.get(f"{name}/{view}", 0) for view in views], dtype=np.float32)
            signal.add_to(scores, list(views.values()), coefficients)
        return scores

    def shortlisted(self, evidence: Evidence, questions: Sequence[Question], count: int) -> list[Question]:
        """Gives each question without candidates the best of the whole catalogue."""
        catalogue = evidence.catalogue
        unlisted = [question for question in questions if not len(question.candidates)]
        shortlists = (
            replace(question, candidates=best_items(catalogue, question.context, scores, count))
            for block in blocks(unlisted, max(1, min(64, SCORE_CELLS // len(catalogue.ids))))
            for question, scores in zip(block, self.of_catalogue(evidence, block), strict=True)
        )
        return [question if len(question.candidates) else next(shortlists) for question in questions]


def fit_linear(catalogue: Catalogue, purchases: Purchases, questions: Sequence[Question], seed: int) -> LinearModel:
    """Questions without candidates teach it to rank the whole catalogue."""
    questions = questions[:MAX_QUESTIONS]
    parts = [
        (Evidence(catalogue, known), [questions[place] for place in places])
        for places, known in folds(purchases, questions, MAX_FOLDS)
    ]
    if len(questions[0].candidates):
        return _fitted(parts)
    # A first model finds the items that matter most to the softmax, and a sample stands for the others.
    random = np.random.default_rng(seed)
    first = _fitted([(evidence, _with_sample(catalogue, part, random)) for evidence, part in parts])
    parts = [(evidence, first.shortlisted(evidence, part, NEGATIVES)) for evidence, part in parts]
    sampled = [(evidence, _with_sample(catalogue, part, random)) for evidence, part in parts]
    stands_for = np.log(max(1, len(catalogue.ids) / NEGATIVES))
    offsets = [
        stands_for * ~np.isin(longer.candidates, [*listed.candidates, *listed.targets])
        for (_, listed_part), (_, longer_part) in zip(parts, sampled, strict=True)
        for listed, longer in zip(listed_part, longer_part, strict=True)
    ]
    return _fitted(sampled, np.concatenate(offsets))


def _with_sample(catalogue: Catalogue, questions: Sequence[Question], random: np.random.Generator) -> list[Question]:
    """Adds the targets and random items to each question's candidates."""
    longer = []
    for question in questions:
        sample = random.choice(len(catalogue.ids), min(NEGATIVES, len(catalogue.ids)), replace=False)
        if not catalogue.repeats:
            sample = np.setdiff1d(sample, question.context)
        candidates = np.unique(np.concatenate([question.candidates, sample, question.targets]))
        longer.append(replace(question, candidates=candidates))
    return longer


def _fitted(parts: Sequence[tuple[Evidence, list[Question]]], offsets: np.ndarray | float = 0) -> LinearModel:
    tables = [evidence.columns(block) for evidence, part in parts for block in blocks(part)]
    questions = [question for _, part in parts for question in part]
    labels = np.concatenate([question.labels for question in questions])
    softmax = CandidateSoftmax(labels, np.array([len(question.candidates) for question in questions]), offsets)
    features = np.concatenate([np.stack(list(columns.values()), axis=1) for columns in tables], dtype=float)
    scales = np.maximum(features.std(0), 1e-6)
    features /= scales

    def loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient, _ = softmax(features @ coefficients)
        return loss + PENALTY * coefficients @ coefficients, gradient @ features + 2 * PENALTY * coefficients

    found = minimize(loss_and_gradient, np.zeros(len(scales)), jac=True, method="L-BFGS-B", options={"ftol": 1e-6})
    return LinearModel(dict(zip(tables[0], (found.x / scales).tolist(), strict=True)))
