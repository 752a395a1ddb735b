"""Requests to an OpenAI-compatible server. Each reply is paid for once."""

import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from datamodules.errors import UserError, first_line
from datamodules.files.cache import cache_folder, read_checked, write_checked
from datamodules.hashing import digest
from lit_modules.backends import server_errors
from lit_modules.backends.replies import NoAnswer, Reply, blocked_reply, read_reply
from lit_modules.settings import Endpoint, RequestSettings
from lit_modules.thoughts import without_thoughts

Request = dict[str, Any]
CHARACTERS_PER_TOKEN = 4
"""An estimate, since the server's tokenizer is unknown."""
GO_ON = "The replies so far are kept, and the same command goes on from there."
TOP_LOGPROBS = (20, 5)
"""Tried in turn, and then none. Most servers list up to 20 tokens, some 5, and some reject the request."""


class ChatClient:
    def __init__(self, endpoint: Endpoint, settings: RequestSettings) -> None:
        from openai import OpenAI

        self.endpoint = endpoint
        self.settings = settings
        self._key = os.environ.get(endpoint.key_env, "").strip()
        # The client itself waits out Retry-After, and backs off after a 429, a 5xx or a time-out.
        self._client = OpenAI(
            base_url=endpoint.url,
            api_key=self._key or "none",
            max_retries=settings.retries,
            timeout=settings.timeout,
        )
        self._cache = cache_folder("replies")
        self._turn = threading.Lock()
        self._next_start = 0.0
        self._top_logprobs: int | None = None
        """How many the server has been found to accept."""

    def request(self, model: str | None, turns: list[Any], limit: int) -> Request:
        params = self.endpoint.params
        ours = {"temperature": 0} | ({} if "max_completion_tokens" in params else {"max_tokens": limit})
        request = {**ours, **params, "model": model, "messages": turns}
        return {name: value for name, value in request.items() if value is not None}

    def cache_path(self, request: Request) -> Path:
        key = digest([self.endpoint.url, request])
        return self._cache / key[:2] / f"{key}.json"

    def reply(self, request: Request, with_logprobs: bool = False) -> Reply:
        """Asking for log-probabilities changes no answer, so it is no part of the cache's key."""
        path = self.cache_path(request)
        stored: Any = read_checked(path)
        if not stored or not stored.keys() >= Reply.__required_keys__:
            stored = self._ask(request, with_logprobs)
            write_checked(path, dict(stored))
        return stored | {"text": without_thoughts(stored["text"])}  # An older entry may still hold a thought.

    def _wait_for_turn(self) -> None:
        if self.settings.per_minute:
            with self._turn:
                time.sleep(max(0.0, self._next_start - time.monotonic()))
                self._next_start = time.monotonic() + 60 / self.settings.per_minute

    def failure(self, cause: str, cure: str) -> UserError:
        return UserError(f"{self.endpoint.url} {self._without_key(cause)}\n{cure} {GO_ON}")

    def _without_key(self, text: str) -> str:
        # Local servers take stand-ins such as `x`, which may well occur in a real answer.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _ask(self, request: Request, with_logprobs: bool) -> Reply:
        from openai import OpenAIError

        try:
            reply = read_reply(self._post_with_logprobs(request) if with_logprobs else self._post(request))
        except NoAnswer as error:
            raise self.failure(*error.args) from None
        except (OpenAIError, ValueError) as error:
            if server_errors.is_blocked(error):
                return blocked_reply()
            cure = server_errors.cure_for(error, self.endpoint.key_env)
            raise self.failure(f"failed: {first_line(error)}", cure) from None
        text = self._without_key(reply["text"])
        if text != reply["text"]:
            reply.pop("logprobs", None)  # Its tokens spell the key too.
        reply["text"] = text
        return reply

    def _post_with_logprobs(self, request: Request) -> Any:
        from openai import APIStatusError

        accepted = self._top_logprobs
        for count in [count for count in TOP_LOGPROBS if accepted is None or count <= accepted]:
            try:
                completion = self._post(request | {"logprobs": True, "top_logprobs": count})
            except APIStatusError as error:
                untried = accepted is None and server_errors.is_unexplained_rejection(error)
                if not (untried or server_errors.names_logprobs(error)):
                    raise
            else:
                self._top_logprobs = count
                return completion
        completion = self._post(request)
        self._top_logprobs = 0
        return completion

    def _post(self, request: Request) -> Any:
        self._wait_for_turn()
        extras = {name: value for name, value in request.items() if name not in ("model", "messages")}
        response = self._client.chat.completions.with_raw_response.create(
            model=request["model"], messages=request["messages"], extra_body=extras
        )
        return json.loads(response.content)
