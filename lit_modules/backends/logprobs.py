"""Scores for a question's options, from the likeliest tokens that a server lists along its one answer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

Position = tuple[str, list[tuple[str, float]]]
"""The token that was written, and each listed token with its log-probability."""
DECORATION = " \t\r\n*(\"'"
LEAST_PROBABILITY = 1e-30
"""Servers give -9999 for a token that is too unlikely to measure."""


def answer_positions(tokens: Any, answer: str) -> list[Position]:
    """The positions from the answer's first token on. Some servers list the tokens of a thought before it."""
    try:
        texts = [entry["token"] for entry in tokens]
        for start in reversed(range(len(texts))):
            if texts[start].strip() and "".join(texts[start:]).lstrip().startswith(answer.strip()):
                return list(map(_position, tokens[start:])) if answer.strip() else []
    except (AttributeError, KeyError, TypeError, ValueError):
        pass  # Log-probabilities in another shape are no reason to lose the answer.
    return []


def _position(entry: dict[str, Any]) -> Position:
    listed = list(entry.get("top_logprobs") or [])
    if all(other["token"] != entry["token"] for other in listed):
        listed.append(entry)
    pairs = [(str(other["token"]), float(other["logprob"])) for other in listed]
    return entry["token"], [(token, logprob) for token, logprob in pairs if math.isfinite(logprob)]


def _meant(text: str, options: Sequence[str]) -> list[str]:
    """The options that an answer with this beginning may turn out to be."""
    text = text.lstrip(DECORATION)
    spellings = {option: option.lstrip(DECORATION) for option in options}
    if begun := [option for option, spelling in spellings.items() if text and spelling.startswith(text)]:
        return begun
    complete = [
        option
        for option, spelling in spellings.items()
        if text.startswith(spelling) and not text[len(spelling) :][:1].isalnum()
    ]
    return [max(complete, key=len)] if complete else []


def option_scores(positions: Sequence[Position], options: Sequence[str]) -> dict[str, float] | None:
    """Each option's log-probability, or None if no listed token leads to any.

    A token that was not written counts in equal parts for the options that it begins. An option that is never
    listed gets half the probability of the least likely token that is, or its share of the rest if that is less.
    """
    mass: dict[str, float] = defaultdict(float)
    written = ""
    path = 1.0
    for token, listed in positions:
        alternatives = [(text, math.exp(logprob)) for text, logprob in listed]
        for text, probability in alternatives:
            meant = _meant(written + text, options) if text != token else []
            for option in meant:
                mass[option] += path * probability / len(meant)
        written += token
        path *= sum(probability for text, probability in alternatives if text == token)
        begun = written.lstrip(DECORATION)
        if not any(option.lstrip(DECORATION).startswith(begun) and option != begun for option in options):
            break
    if meant := _meant(written, options):
        mass[min(meant, key=len)] += path
    if not mass:
        return None
    first = [math.exp(logprob) for _, logprob in positions[0][1]]
    unlisted = min(min(*first, *mass.values(), 1.0) / 2, (1 - sum(first)) / max(1, len(options) - len(mass)))
    return {option: math.log(max(mass.get(option, unlisted), LEAST_PROBABILITY)) for option in options}
