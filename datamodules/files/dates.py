"""Times as people write them, put in order."""

import re
from collections.abc import Callable
from datetime import datetime

import pandas as pd

from datamodules.errors import UserError

NUMBER = re.compile(r"\d+(?:\.\d+)?")
DAY_AND_MONTH = re.compile(r"(\d{1,2})([./ -]) ?(\d{1,2})[./ -] ?(?:\d{4}|\d{2})(?!\d)")


def seconds(texts: list[str], date_format: str | None, error: Callable[[str, str], UserError]) -> dict[str, float]:
    """A number for each text. `error` makes the message about a text and a cause."""
    distinct = list(dict.fromkeys(texts))
    if not date_format and all(map(NUMBER.fullmatch, distinct)):
        return {text: float(text) for text in distinct}
    day_first = not date_format and _day_is_first(distinct, error)
    result = {}
    for text in distinct:
        try:
            if date_format:
                moment = pd.Timestamp(datetime.strptime(text, date_format))
            elif not re.search(r"\d{4}", text) and not DAY_AND_MONTH.match(text) and len(re.findall(r"\d+", text)) < 2:
                raise ValueError("no year")
            else:
                moment = _parsed(text, day_first)
            result[text] = moment.timestamp()
        except (ValueError, OverflowError) as cause:
            raise error(
                text, f"'{text}' is not a date. Write it as 2025-01-31, or give --set date_format=..."
            ) from cause
    return result


def _parsed(text: str, day_first: bool) -> pd.Timestamp:
    from dateutil.parser import parse

    return pd.Timestamp(parse(text, dayfirst=day_first) if DAY_AND_MONTH.match(text) else text)


def _day_is_first(texts: list[str], error: Callable[[str, str], UserError]) -> bool:
    dates = [match for match in map(DAY_AND_MONTH.match, texts) if match]
    days, months = ([date for date in dates if int(date[place]) > 12] for place in (1, 3))
    if days and months:
        raise error(
            months[0].string, f"'{months[0][0]}' has the month first, and '{days[0][0]}' the day. Write all alike."
        )
    unclear = [date for date in dates if date[1] != date[3] and date[2] != "."]  # With dots, the day comes first.
    if unclear and not (days or months):
        raise error(
            unclear[0].string,
            f"'{unclear[0][0]}' could have the day or the month first. Say which, as in --set date_format=%d/%m/%Y.",
        )
    return not months
