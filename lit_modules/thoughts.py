"""The marks with which reasoning models set a thought apart from their answer."""

import re

TAG = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
OPENING = "|".join(
    [
        rf"<{TAG}>",
        r"\[THINK\]",
        "◁think▷",
        r"<\|START_THINKING\|>",
        r"<\|begin_of_thought\|>",
        r"<\|channel>thought",
        r"(?:<\|start\|>assistant)?<\|channel\|>analysis",
        r"\A\s*Here is my thought process:",
        # A server that drops special tokens leaves only the names of gpt-oss's channels.
        r"\Aanalysis(?=[A-Z])",
    ]
)
CLOSING = "|".join(
    [
        rf"</{TAG}>",
        r"\[/THINK\]",
        "◁/think▷",
        r"<\|END_THINKING\|>",
        r"<\|end_of_thought\|>",
        r"<channel\|>",
        r"<\|channel\|>final<\|message\|>",
        "assistantfinal",
    ]
)
THOUGHT = re.compile(rf"(?:{OPENING}).*?(?:{CLOSING}|Here is my response:|\Z)", re.DOTALL)
WRAPPER = re.compile(r"</?answer>|<\|(?:START_RESPONSE|END_RESPONSE|begin_of_solution|end_of_solution|return)\|>")
"""Some models also mark the answer that follows a thought."""


def opens_a_thought(text: str) -> bool:
    return re.search(rf"(?:{OPENING})\s*\Z", text) is not None


def ends_a_thought(text: str) -> bool:
    return re.search(rf"(?:{CLOSING})\s*\Z", text) is not None


def starts_inside_a_thought(text: str) -> bool:
    """Whether the text closes a thought that the chat template opened."""
    return re.search(CLOSING, THOUGHT.sub("", text)) is not None


def without_thoughts(text: str) -> str:
    """The answer alone. A thought that is never closed runs to the end of the text."""
    answer = re.split(CLOSING, THOUGHT.sub("", text))[-1]
    return text if answer == text else WRAPPER.sub("", answer)
