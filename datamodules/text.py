"""When two texts count as the same, and what their words are."""

import unicodedata

import regex

WORD = regex.compile(r"[\p{L}\p{N}\p{M}]+")
INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}+")
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The scripts that put no spaces between words."""
TOKEN = regex.compile(rf"[{UNSPACED}]|[\p{{L}}\p{{N}}--[{UNSPACED}]][\p{{L}}\p{{N}}\p{{M}}--[{UNSPACED}]]*", regex.V1)


def visible(text: str) -> str:
    """Gives the text without invisible characters, in one Unicode form and one letter case."""
    return unicodedata.normalize("NFKC", INVISIBLE.sub("", text)).casefold()


def plain_words(text: str) -> str:
    """Gives the visible words without punctuation. A text that has none, such as an emoji, stays as it is."""
    return " ".join(WORD.findall(visible(text))) or text


def twin_key(text: str) -> str:
    """Gives one key for texts that differ only in Unicode form, invisible characters, punctuation, spacing or case."""
    return plain_words(text).replace(" ", "")


def tokens(text: str) -> list[str]:
    """Gives the words that ROUGE counts. A script without spaces gives a token per character."""
    return TOKEN.findall(text.lower())


def flat_text(value: str | list[str]) -> str:
    return " ".join(value) if isinstance(value, list) else value
