"""Mistakes that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """The message names the cause and the cure. The command line prints it and exits with status 2."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    choices = sorted(known)
    nearest = get_close_matches(str(name).lower(), choices, n=1)
    cure = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {kind} '{name}'. {cure}")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
