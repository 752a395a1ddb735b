"""What a server's error means. Providers differ in their statuses, so the wording counts too."""

import re

BLOCKED = re.compile(
    r"content_filter|contentfiltered|responsibleaipolicyviolation|content_policy_violation|content management policy"
    r"|content filtering policy|invalid_prompt|prohibited_content|data_inspection_failed|(input|prompt) was flagged"
)
NO_CREDIT = re.compile(r"insufficient[_ ](quota|balance|credit)|credit[_ ]balance|billing_|(spend|usage) limit")
TOO_LONG = re.compile(
    r"context[_ ](length|window|size)|maximum model length|max_model_len|(prompt|input) is too long"
    r"|exceeds the maximum number of tokens|request too large"
)
BAD_KEY = re.compile(r"api[_ ]key[_ ](not valid|invalid|expired)|pass a valid api key")


def status_of(error: Exception) -> int | None:
    return getattr(error, "status_code", None)


def _wording(error: Exception) -> str:
    """The message, and the codes that only the body holds."""
    return f"{error} {getattr(error, 'body', '')}".lower()


def is_blocked(error: Exception) -> bool:
    """Whether a content filter refused this one request."""
    return status_of(error) in (400, 403) and bool(BLOCKED.search(_wording(error)))


def names_logprobs(error: Exception) -> bool:
    return status_of(error) in (400, 403, 422, 500, 501) and "logprob" in _wording(error)


def is_unexplained_rejection(error: Exception) -> bool:
    """Whether the server may have rejected a parameter without naming it."""
    text = _wording(error)
    return status_of(error) in (400, 422) and not any(
        sign.search(text) for sign in (BLOCKED, NO_CREDIT, TOO_LONG, BAD_KEY)
    )


def cure_for(error: Exception, key_env: str) -> str:
    status = status_of(error)
    text = _wording(error)
    if status == 402 or NO_CREDIT.search(text):
        return "The account's quota or credit is used up. Add credit, or raise its spending limit."
    if status == 413 or TOO_LONG.search(text):
        return (
            "The prompt and its answer exceed the context that the server allows. "
            "Lower text_tokens, shots, candidates or max_new_tokens."
        )
    if status == 401 or BAD_KEY.search(text):
        return f"Put a valid key in {key_env}."
    if status == 403:
        return f"Access is denied. Check that the key in {key_env} has permission for this model, region and network."
    if status == 404:
        return "Check --model, and that the URL ends in /v1."
    if status == 429:
        return "Lower requests.concurrency, or set requests.per_minute."
    if status in (400, 422) and "max_completion_tokens" in text:
        return "Set max_completion_tokens in the endpoint's `params`, with room for the model's reasoning."
    if status in (400, 422):
        return "Check the endpoint's `params`: a null removes a parameter that the model rejects."
    if status == 408 or "timed out" in text:
        return "Check the server, or raise requests.timeout."
    if status is None:
        return "Check the URL, and that the server is running."
    return "Check the server, or raise requests.retries."
