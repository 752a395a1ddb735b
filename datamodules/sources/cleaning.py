"""Product text as a shopper sees it."""

import html
import re

# Naming the elements keeps text such as `<5 kg` or `<Large>`.
INLINE = "a|abbr|b|bdi|big|cite|code|del|em|font|i|ins|mark|q|s|small|span|strike|strong|sub|sup|time|tt|u|wbr"
BLOCKS = (
    "address|article|aside|audio|blockquote|body|br|button|caption|center|col|colgroup|dd|details|div|dl|dt|embed"
    "|figcaption|figure|footer|form|h[1-6]|head|header|hr|html|iframe|img|input|label|li|link|main|meta|nav|object|ol"
    "|p|path|picture|pre|section|source|summary|svg|table|tbody|td|tfoot|th|thead|tr|ul|video|[a-z]{1,3}:[a-z]{1,20}"
)
HIDDEN = re.compile(
    r"<!--.*?(?:-->|$)|<!doctype[^<>]*>|<(script|style|noscript)\b[^<>]*>.*?(?:</\1\s*>|$)|<title>[^<]*</title>", re.I
)


def tag_pattern(elements: str) -> re.Pattern[str]:
    """Shop pages also hold broken tags, such as `< br>` and a closing tag cut off by a length limit."""
    attributes = r"""(?:\s[^<>=]{1,80}=(?:"[^"<]*+"|[^<>])*+)?"""
    return re.compile(rf"<\s?/?\s?(?:{elements}){attributes}\s?/?\s?>|</(?:{elements})\b", re.I)


INLINE_TAG = tag_pattern(INLINE)
BLOCK_TAG = tag_pattern(BLOCKS)


def one_line(text: object) -> str:
    return "" if text is None else " ".join(str(text).split())


def without_markup(text: object) -> str:
    """A block ends a word. An inline element does not, since editors put those around single letters."""
    line = one_line(text)
    if "<" in line:
        line = INLINE_TAG.sub("", BLOCK_TAG.sub(" ", HIDDEN.sub(" ", line)))
    return one_line(html.unescape(line))


# Runs that were stored with data_version 1 repeat only with this narrower cleaning.
FIRST_ELEMENTS = (
    "a|b|big|br|center|div|em|font|h[1-6]|hr|i|img|li|ol|p|small|span|strong|sub|sup|table|tbody|td|th|tr|u|ul"
)
FIRST_TAG = re.compile(
    rf"<\s?/?\s?(?:{FIRST_ELEMENTS})(?:\s[^<>=]{{1,40}}=[^<>]{{0,500}})?\s?/?\s?>|</(?:{FIRST_ELEMENTS})\b", re.I
)
CLEANERS = {1: lambda text: one_line(html.unescape(FIRST_TAG.sub(" ", one_line(text)))), 2: without_markup}
"""By `data_version`."""
