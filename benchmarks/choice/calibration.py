"""A confidence that means what it says, and the rows that are sure enough for a wanted precision."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from datamodules.errors import UserError
from datamodules.formats.items import picks
from lit_modules.answer import Answer

MIN_ROWS = 30
CURVE_POINTS = 100
BINS = 10


def _judged(answers: Iterable[Answer]) -> tuple[np.ndarray, np.ndarray]:
    pairs = [(answer.confidence, picks(answer.prediction)[:1] == [answer.example.target]) for answer in answers]
    known = np.array([pair for pair in pairs if pair[0] is not None], dtype=float).reshape(-1, 2)
    return known[:, 0], known[:, 1]


def _log_odds(confidence: Any) -> Any:
    return logit(np.clip(confidence, 1e-9, 1 - 1e-9))


def calibrated(calibration: dict[str, Any], confidence: Any) -> Any:
    return expit(calibration["slope"] * _log_odds(confidence) + calibration["intercept"])


def fit_calibration(answers: Iterable[Answer]) -> dict[str, Any] | None:
    """Is Platt's scaling, with the precision of the surest rows by their share. Without scores it gives None."""
    raw, right = _judged(answers)
    if len(raw) < MIN_ROWS:
        return None
    # Platt's targets keep the fit finite where every row is right.
    soft = np.where(right, (right.sum() + 1) / (right.sum() + 2), 1 / (len(right) - right.sum() + 2))

    def loss(line: np.ndarray) -> float:
        logits = line[0] * _log_odds(raw) + line[1]
        return -float(np.mean(soft * log_expit(logits) + (1 - soft) * log_expit(-logits)))

    slope, intercept = minimize(loss, [1, 0], bounds=[(1e-3, None), (None, None)]).x
    calibration: dict[str, Any] = {"slope": float(slope), "intercept": float(intercept)}
    confidence = calibrated(calibration, raw)
    cuts = np.unique(np.quantile(confidence, np.linspace(0, 1, CURVE_POINTS + 1), method="lower"))
    calibration["curve"] = [
        {"confidence": float(cut), "coverage": float(kept.mean()), "precision": float(right[kept].mean())}
        for cut in cuts
        if (kept := confidence >= cut).sum() >= MIN_ROWS
    ]
    return calibration


def calibration_error(calibration: dict[str, Any], answers: Iterable[Answer]) -> float:
    """Gives the expected calibration error over bins of equal width."""
    raw, right = _judged(answers)
    confidence = calibrated(calibration, raw)
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / max(1, len(raw)))


def least_confidence(calibration: dict[str, Any] | None, precision: float) -> float:
    if not calibration:
        raise UserError("min_precision needs a run of `lightning choose` whose winner has a confidence. Leave it out.")
    enough = [point for point in calibration["curve"] if point["precision"] >= precision]
    if not enough:
        best = max(point["precision"] for point in calibration["curve"])
        raise UserError(f"On validation, even the surest rows reached a precision of only {best:.3f}. Ask for less.")
    return 0 if enough[0]["coverage"] == 1 else enough[0]["confidence"]
