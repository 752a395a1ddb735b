"""A list of titles, read from whatever a model wrote around it."""

import html
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from datamodules.catalogue import title_key

NUMBERED = re.compile(r"[\s*#]*(?:rank\s*)?[(\[#]?(\d{1,4})(?:st|nd|rd|th)?(?:[.):\]]\**(?!\d)|\s+-\s)\s*(.*)", re.I)
BULLETED = re.compile(r"\s*[-*•]\s+(.*)")
QUOTED = re.compile(r""""((?:[^"\\\n]|\\.)*)"|(?<!\w)'((?:[^'\\\n]|\\.|'(?=\w))*)'(?!\w)""")
QUOTED_LINE = re.compile(r"""\s*(["'“].*["'”]),?\s*""")
ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")
REMARK = re.compile(r"""\s[-\u2013\u2014]\s|:\s|\s\(|\*\*|["”]|\.\s""")
CLOSED = re.compile(r"""\*\*|["”]|\.\.\.|…""")
LONGEST_ENTRY = 600
LEAST_LIKENESS = 0.8


def read_ranking(output: str, titles: Sequence[str]) -> list[int | None]:
    """The place in `titles` of each entry, or None for an invented one. A repeat counts once."""
    return list({text if place is None else place: place for text, place in best_list(output, titles)}.values())


def best_list(output: str, titles: Sequence[str]) -> list[tuple[str, int | None]]:
    """Reasoning may hold lists too. The answer is the last of those that name the most candidates."""
    keys = {title_key(title): place for place, title in enumerate(titles)}
    lists = [[(entry, _resolve(entry, keys)) for entry in entries] for entries in _lists(output, keys)]
    return max(reversed(lists), key=lambda entries: len({place for _, place in entries} - {None}), default=[])


def _lists(output: str, keys: dict[str, int]) -> Iterator[list[str]]:
    """Every reading of the output as a list. Those with the clearest marks come last."""
    lines = output.splitlines()
    for line in lines:
        yield from _within(line)
    yield from _runs([line if title_key(line) in keys or _is_plain(line) else None for line in lines])
    for pattern in (BULLETED, QUOTED_LINE):
        yield from _runs([(match := pattern.fullmatch(line)) and match[1] for line in lines if line.strip()])
    numbered: list[str] = []
    matches = list(filter(None, map(NUMBERED.fullmatch, lines)))
    counts_up = any(match[1] != "1" for match in matches)  # Markdown lets every entry be number 1.
    for before, match in zip([None, *matches], matches, strict=False):
        if before and counts_up and int(match[1]) <= min(1, int(before[1])):
            yield numbered
            numbered = []
        numbered.append(match[2])
    yield numbered


def _is_plain(line: str) -> bool:
    return (
        any(map(str.isalnum, line))
        and not line.rstrip("* ").endswith((":", "[", ".", "!"))
        and not line.startswith("`")
    )


def _runs(entries: list[str | None]) -> Iterator[list[str]]:
    run: list[str] = []
    for entry in [*entries, None]:
        if entry:
            run.append(entry)
        elif run:
            yield run
            run = []


def _within(line: str) -> Iterator[list[str]]:
    """Lists written on one line."""
    tail = line.partition(": ")[2] or line
    for separator in (",", ";", " > "):
        if separator in tail:
            yield tail.split(separator)
    if len(quoted := [first or second for first, second in QUOTED.findall(line[line.find("[") + 1 :])]) > 1:
        yield quoted
    entries = list[str]()
    rest = line.partition("1. ")[2]
    while rest:
        entry, _, rest = rest.partition(f" {len(entries) + 2}. ")
        entries.append(entry)
    if len(entries) > 1:
        yield entries


def _resolve(entry: str, keys: dict[str, int]) -> int | None:
    entry = ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else match[2], entry[:LONGEST_ENTRY])
    if (whole := title_key(entry)) in keys:
        return keys[whole]
    entry = html.unescape(entry)
    # A remark may follow the title, so each part up to a dash, a colon or a bracket is tried, longest first.
    heads = [title_key(entry[: match.start()]) for match in REMARK.finditer(entry)]
    heads = [title_key(entry), *reversed(heads)]
    if exact := next((head for head in heads if head in keys), None):
        return keys[exact]
    # The part before a dash may be only a brand, so a title counts as shortened only where it clearly ends.
    closed = [title_key(entry[: match.start()]) for match in CLOSED.finditer(entry)]
    for head in [heads[0], *reversed(closed)]:
        if len(found := _shortened(head, keys)) == 1:
            return keys[found[0]]
    found = [key for key in keys if _misspelt(heads[0], key)]
    return keys[found[0]] if len(found) == 1 else None


def _shortened(head: str, keys: dict[str, int]) -> list[str]:
    """Gives the titles that begin with these words, or else hold them all in this order."""
    words = head.split()
    if len(words) < 2 and len(head) < 12:
        return []
    # An output may be cut off within a word, but 2 is not the start of 20.
    starts = [key for key in keys if key.startswith(f"{head} " if head[-1].isdigit() else head)]
    return starts or [key for key in keys if len(words) > 2 and _holds(key.split(), words)]


def _holds(title: list[str], words: list[str]) -> bool:
    rest = iter(title)
    return all(word in rest for word in words)


def _misspelt(head: str, key: str) -> bool:
    """Another word or number means another product, however like the rest."""
    if head.replace(" ", "") == key.replace(" ", ""):
        return re.findall(r"\d+", head) == re.findall(r"\d+", key)
    written = head.split()
    right = key.split()
    return len(written) == len(right) > 1 and all(map(_same_word, written, right))


def _same_word(written: str, right: str) -> bool:
    if written == right:
        return True
    long_words = (written + right).isalpha() and min(len(written), len(right)) > 3
    return long_words and written[0] == right[0] and SequenceMatcher(None, written, right).ratio() >= LEAST_LIKENESS
