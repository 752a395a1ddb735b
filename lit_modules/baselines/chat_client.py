"""Requests to an OpenAI-compatible server. Each reply is paid for once."""

import os
import threading
import time
from pathlib import Path
from typing import Any, TypedDict

from datamodules.errors import UserError, first_line
from datamodules.files.cache import cache_folder, read_checked, write_checked
from datamodules.hashing import digest
from lit_modules.settings import Endpoint, RequestSettings

Request = dict[str, Any]
GO_ON = "The replies so far are kept, and the same command goes on from there."


class Reply(TypedDict):
    text: str
    hit_limit: bool
    prompt_tokens: int
    output_tokens: int


class ChatClient:
    def __init__(self, endpoint: Endpoint, settings: RequestSettings) -> None:
        from openai import OpenAI

        self.endpoint, self.settings = endpoint, settings
        self._key = os.environ.get(endpoint.key_env, "").strip()
        # The client itself waits out Retry-After, and backs off after a 429, a 5xx or a time-out.
        self._client = OpenAI(
            base_url=endpoint.url,
            api_key=self._key or "none",
            max_retries=settings.retries,
            timeout=settings.timeout,
        )
        self._cache = cache_folder("replies")
        self._turn, self._next_start = threading.Lock(), 0.0

    def cache_path(self, request: Request) -> Path:
        key = digest([self.endpoint.url, request])
        return self._cache / key[:2] / f"{key}.json"

    def reply(self, request: Request) -> Reply:
        path = self.cache_path(request)
        stored: Any = read_checked(path)
        if not stored or stored.keys() != Reply.__required_keys__:
            write_checked(path, dict(stored := self._ask(request)))
        return stored

    def _wait_for_turn(self) -> None:
        if self.settings.per_minute:
            with self._turn:
                time.sleep(max(0.0, self._next_start - time.monotonic()))
                self._next_start = time.monotonic() + 60 / self.settings.per_minute

    def _failure(self, cause: str, cure: str) -> UserError:
        return UserError(f"{self.endpoint.url} {self._without_key(cause)}\n{cure} {GO_ON}")

    def _without_key(self, text: str) -> str:
        # Local servers take stand-ins such as `x`, which may well occur in a real answer.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _ask(self, request: Request) -> Reply:
        from openai import OpenAIError

        self._wait_for_turn()
        extras = {name: value for name, value in request.items() if name not in ("model", "messages")}
        try:
            response = self._client.chat.completions.create(
                model=request["model"], messages=request["messages"], extra_body=extras
            )
        except (OpenAIError, ValueError) as error:
            cures = {
                400: "Check the endpoint's `params`: a null removes a parameter that the model rejects.",
                401: f"Put a valid key in {self.endpoint.key_env}.",
                404: "Check --model, and that the URL ends in /v1.",
                429: "Lower requests.concurrency, or set requests.per_minute.",
            }
            cure = cures.get(getattr(error, "status_code", 0), "Check the server, or raise requests.timeout.")
            raise self._failure(f"failed: {first_line(error)}", cure) from None
        choice = next(iter(getattr(response, "choices", None) or []), None)
        message = getattr(choice, "message", None)
        text = None if message is None else message.refusal or message.content
        reason = getattr(choice, "finish_reason", None)
        if isinstance(text, str) and text.lstrip().startswith("<think>"):
            text = text.partition("</think>")[2]
        if reason == "length" and not (text or "").strip():
            raise self._failure(
                "cut a reply off before any answer, as happens when a model reasons first.",
                "Raise max_new_tokens, or the limit in the endpoint's `params`.",
            )
        if not isinstance(text, str) or (reason != "stop" and not text.strip()):
            raise self._failure(f"sent a reply with no answer in it (finish reason: {reason}).", "Check the server.")
        return Reply(
            text=self._without_key(text),
            hit_limit=reason == "length",
            prompt_tokens=getattr(response.usage, "prompt_tokens", 0) or 0,
            output_tokens=getattr(response.usage, "completion_tokens", 0) or 0,
        )
