"""A column of times as people write them, put in order. The whole column has one format."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import cache

from dateutil.parser import parse

from datamodules.errors import UserError

NUMBER = re.compile(r"\d+(?:\.\d+)?")
WEEKDAY = re.compile(r"\b(?:mon|tues?|wed(?:nes)?|thur?s?|fri|sat(?:ur)?|sun)(?:day)?\b\.?,?", re.I)
CLOCK = re.compile(
    r"(?:T|\bat )?(\d{1,2}:\d{2}(?::\d{2}(?:[.,]\d+)?)?(?:\s*[ap]\.?m\b\.?)?)\s*(?:Z|UTC|GMT)?\s*([+-]\d{2}:?\d{2}\b)?",
    re.I,
)
DAY_AND_MONTH = re.compile(r"(\d{1,2})([./ -]) ?(\d{1,2})[./ -] ?(?:\d{4}|\d{2})(?!\d)")
YEAR_FIRST = re.compile(r"\d{4}(?:[./ -] ?\d|\d{4})")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
Complaint = Callable[[str, str], UserError]
"""Makes the message about a text and a cause."""


def are_numbers(texts: Iterable[str], date_format: str | None) -> bool:
    return not date_format and all(map(NUMBER.fullmatch, texts))


def seconds(texts: Iterable[str], date_format: str | None, complain: Complaint) -> dict[str, float]:
    """Gives a number for each text. A time without a zone counts as UTC."""
    distinct = list(dict.fromkeys(texts))
    if are_numbers(distinct, date_format):
        return {text: float(text) for text in distinct}
    parts = {text: _day_and_clock(text) for text in distinct}
    example_of = {day: text for text, (day, _) in reversed(parts.items())}
    day_first = not date_format and _day_is_first(dict(reversed(example_of.items())), complain)
    midnight = cache(lambda day: _midnight(day, day_first))
    since_midnight = cache(lambda clock: _timestamp(parse(clock, default=EPOCH)) if clock else 0.0)
    result = {}
    for text, (day, clock) in parts.items():
        try:
            if date_format:
                result[text] = _timestamp(datetime.strptime(text, date_format))
            else:
                result[text] = midnight(day) + since_midnight(clock)
        except (ValueError, OverflowError) as cause:
            cure = "Write it as 2025-01-31, or give --set date_format=..."
            raise complain(text, f"'{text}' is not a date. {cure}") from cause
    return result


def _timestamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _day_and_clock(text: str) -> tuple[str, str]:
    day = WEEKDAY.sub(" ", text)
    clock = ""
    if match := CLOCK.search(day):
        day = f"{day[: match.start()]} {day[match.end() :]}"
        clock = f"{match[1]} {match[2] or ''}"
    return day.strip(" ,-()"), clock


def _midnight(day: str, day_first: bool) -> float:
    if not re.search(r"\d{4}", day) and not DAY_AND_MONTH.match(day) and len(re.findall(r"\d+", day)) < 2:
        raise ValueError("It has no year.")
    return _timestamp(parse(day, default=EPOCH, dayfirst=day_first and bool(DAY_AND_MONTH.match(day)), ignoretz=True))


def _style(day: str) -> str:
    if NUMBER.fullmatch(day) and len(day) != 8:
        return "a number"
    return "the year last" if DAY_AND_MONTH.match(day) else "the year first" if YEAR_FIRST.match(day) else "words"


def _day_is_first(example_of: dict[str, str], complain: Complaint) -> bool:
    """`example_of` has a whole text for each day."""
    styles: dict[str, str] = {}
    for day, text in example_of.items():
        if any(map(str.isdigit, day)):
            styles.setdefault(_style(day), text)
    # A spreadsheet that converts only some of a column's dates has swapped day and month in those.
    if len(styles) > 1 and styles.keys() != {"the year first", "words"}:
        first, second, *_ = styles.values()
        raise complain(second, f"'{second}' is written in another format than '{first}'. Write all dates alike.")
    dates = [match for match in map(DAY_AND_MONTH.match, example_of) if match]
    days = [date for date in dates if int(date[1]) > 12]
    months = [date for date in dates if int(date[3]) > 12]
    if days and months:
        cause = f"'{months[0][0]}' has the month first, and '{days[0][0]}' the day. Write all alike."
        raise complain(example_of[months[0].string], cause)
    unclear = [date for date in dates if date[1] != date[3] and date[2] != "."]  # With dots, the day comes first.
    if unclear and not (days or months):
        cause = f"'{unclear[0][0]}' could have the day or the month first."
        raise complain(example_of[unclear[0].string], f"{cause} Say which, as in --set date_format=%d/%m/%Y.")
    return not months
