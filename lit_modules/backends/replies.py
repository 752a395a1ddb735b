"""A chat completion, in any of the shapes that servers send, as the answer alone."""

import re
from typing import Any, NotRequired, TypedDict

from lit_modules.backends.logprobs import Position, answer_positions
from lit_modules.thoughts import starts_inside_a_thought, without_thoughts

CUT_OFF = ("length", "model_length", "max_tokens")
FILTERED = re.compile(r"content_filter|safety|prohibited_content|recitation|blocklist|spii|refusal|guardrail")


class Reply(TypedDict):
    text: str
    hit_limit: bool
    prompt_tokens: int
    output_tokens: int
    blocked: NotRequired[bool]
    """A content filter or the model refused the request."""
    began_in_thought: NotRequired[bool]
    """The server's chat template opened a thought, so the reply only closed it."""
    logprobs: NotRequired[list[Position]]


class NoAnswer(Exception):
    """Its arguments are the cause and the cure."""


def cut_off_in_thought() -> NoAnswer:
    return NoAnswer(
        "cut a reply off before any answer, as happens when a model reasons first.",
        "Raise max_new_tokens, or the limit in the endpoint's `params`.",
    )


def blocked_reply(prompt_tokens: int = 0, output_tokens: int = 0) -> Reply:
    return Reply(text="", hit_limit=False, prompt_tokens=prompt_tokens, output_tokens=output_tokens, blocked=True)


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _content(message: dict[str, Any]) -> str | None:
    content = message.get("content")
    if isinstance(content, list):  # Mistral sends thoughts and text as typed parts.
        return "".join(part.get("text") or "" for part in map(_object, content) if part.get("type") == "text")
    if content is None and (message.get("reasoning") or message.get("reasoning_content")):
        return ""
    return content if isinstance(content, str) else None


def read_reply(completion: Any) -> Reply:
    choice = _object(next(iter(_object(completion).get("choices") or []), None))
    message = _object(choice.get("message"))
    usage = _object(_object(completion).get("usage"))
    prompt_tokens = usage.get("prompt_tokens") or 0
    output_tokens = usage.get("completion_tokens") or 0
    reason = str(choice.get("finish_reason")).lower()
    if FILTERED.search(reason) or message.get("refusal"):
        return blocked_reply(prompt_tokens, output_tokens)

    content = _content(message)
    text = without_thoughts(content or "")
    if reason in CUT_OFF and not text.strip():
        raise cut_off_in_thought()
    if content is None or reason in ("error", "abort") or (reason != "stop" and not text.strip()):
        detail = _object(completion).get("error") or f"finish reason: {reason}"
        raise NoAnswer(f"sent a reply with no answer in it ({detail}).", "Check the server.")
    reply = Reply(text=text, hit_limit=reason in CUT_OFF, prompt_tokens=prompt_tokens, output_tokens=output_tokens)
    if starts_inside_a_thought(content):
        reply["began_in_thought"] = True
    if tokens := _object(choice.get("logprobs")).get("content"):
        reply["logprobs"] = answer_positions(tokens, text)
    return reply
