"""Product text as a shopper sees it."""

import html
import re

# Shop pages also hold broken tags, such as `< br>` and a closing tag cut off by a length limit.
# Naming the elements keeps text such as `<5 kg` or `<Large>`.
ELEMENTS = "a|b|big|br|center|div|em|font|h[1-6]|hr|i|img|li|ol|p|small|span|strong|sub|sup|table|tbody|td|th|tr|u|ul"
TAG = re.compile(rf"<\s?/?\s?(?:{ELEMENTS})(?:\s[^<>=]{{1,40}}=[^<>]{{0,500}})?\s?/?\s?>|</(?:{ELEMENTS})\b", re.I)


def one_line(text: object) -> str:
    return "" if text is None else " ".join(str(text).split())


def without_markup(text: object) -> str:
    return one_line(html.unescape(TAG.sub(" ", one_line(text))))
