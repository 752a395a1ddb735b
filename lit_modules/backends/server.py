"""The methods that train nothing, on a model behind an OpenAI-compatible server."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any

from datamodules.examples import Example
from datamodules.files.media import data_url, open_photo
from datamodules.prompts import MARK, Prompt, Slot, cut
from datamodules.task import Task
from lit_modules.answer import Answer
from lit_modules.backends.chat_client import CHARACTERS_PER_TOKEN, ChatClient, Request
from lit_modules.backends.logprobs import option_scores
from lit_modules.backends.replies import Reply, cut_off_in_thought
from lit_modules.features.summaries import needed_items
from lit_modules.settings import LanguageModelSettings

RequestSize = tuple[int, float]
"""About how many prompt tokens, and at most how many output tokens."""


def _total(sizes: Collection[RequestSize]) -> RequestSize:
    return sum(prompt for prompt, _ in sizes), sum(output for _, output in sizes)


def _token_ends(text: str) -> range:
    return range(CHARACTERS_PER_TOKEN, len(text) + CHARACTERS_PER_TOKEN, CHARACTERS_PER_TOKEN)


def _content(text: str, slots: Iterator[Slot]) -> list[dict[str, Any]]:
    """A turn's text with its photos in their places."""
    first, *rest = text.split(MARK)
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for after in rest:
        if photo := open_photo(next(slots).key):
            parts.append({"type": "image_url", "image_url": {"url": data_url(photo)}})
        parts.append({"type": "text", "text": after})
    return [part for part in parts if part.get("text") != ""]


@dataclass
class ServerAnswer(Answer):
    blocked: bool = False
    """Whether a content filter or the model refused the request."""


class Server:
    def __init__(self, settings: LanguageModelSettings, on_progress: Callable[[int], None]) -> None:
        self.settings = settings
        self.on_progress = on_progress

    @cached_property
    def client(self) -> ChatClient:
        return ChatClient(self.settings.endpoint, self.settings.requests)

    def _asked(self, task: Task, example: Example) -> tuple[Prompt, int, bool]:
        """The prompt, its answer's limit, and whether it was cut."""
        whole = task.prompt(example)
        budget = task.settings.text_tokens or self.settings.max_length
        prompt = whole.shortened(partial(cut, budget=budget, token_ends=_token_ends, each=task.settings.field_tokens))
        # No token is shorter than a byte, so any legal answer fits.
        longest = task.format.longest(example.fields, lambda pieces, first: max(len(p.encode()) for p in pieces))
        return prompt, max(longest + 1, task.settings.max_new_tokens), prompt != whole

    def _request(self, prompt: Prompt, limit: int) -> Request:
        slots = iter(prompt.slots())
        turns = [
            {**turn, "content": _content(turn["content"], slots)} if prompt.slots() else turn
            for turn in prompt.messages()
        ]
        return self.client.request(self.settings.model, turns, limit)

    def _replies(self, prompts: Sequence[Prompt], limits: Sequence[int], with_logprobs: bool = False) -> list[Reply]:
        def ask(prompt: Prompt, limit: int) -> Reply:
            return self.client.reply(self._request(prompt, limit), with_logprobs)

        asked = list(zip(prompts, limits, strict=True))
        pool = ThreadPoolExecutor(self.settings.requests.concurrency)
        self.client  # noqa: B018  Made once, before the threads need it.
        try:
            futures = {pair: pool.submit(ask, *pair) for pair in dict.fromkeys(asked)}
            for future in as_completed(futures.values()):
                future.result()
                self.on_progress(1)
        finally:
            pool.shutdown(cancel_futures=True)  # Requests under way are paid for, so they may finish.
        replies = [futures[pair].result() for pair in asked]
        # Where the server's template opens a thought, a reply that was cut off before closing it has no mark of one.
        unmarked = [reply for reply in replies if not reply.get("began_in_thought")]
        if len(unmarked) < len(replies) and any(reply["hit_limit"] for reply in unmarked):
            raise self.client.failure(*cut_off_in_thought().args)
        return replies

    def reply(self, prompts: Sequence[Prompt], limit: int) -> list[str]:
        return [reply["text"].strip() for reply in self._replies(prompts, [limit] * len(prompts))]

    def _requests(self, tasks: Collection[Task]) -> Iterator[tuple[Path, RequestSize]]:
        """Gives each request of a run by its place in the cache, with its size."""
        for task in tasks:
            for example in chain(task.test, task.validation):
                prompt, limit, _ = self._asked(task, example)
                request = self._request(prompt, limit)
                prompt_tokens = sum(len(_token_ends(turn["content"])) for turn in prompt.messages())
                output_tokens = request.get("max_tokens") or request.get("max_completion_tokens") or inf
                yield self.client.cache_path(request), (prompt_tokens, output_tokens)

    def tokens(self, tasks: Collection[Task]) -> RequestSize:
        """Gives the size of a whole run, cached or not."""
        return _total(dict(self._requests(tasks)).values())

    def plan(self, tasks: Collection[Task]) -> str:
        asked = list(self._requests(tasks))
        total = len(asked)
        unpaid = {path: sizes for path, sizes in asked if not path.exists()}
        prompt_tokens, output_tokens = _total(unpaid.values())
        outputs = "no limit on" if output_tokens == inf else f"at most {output_tokens:,}"
        unseen = sum(len(items) for task in tasks for items in needed_items(task, task.test).values())
        more = f" Photos and summaries of {unseen:,} items come on top, unless cached." if unseen else ""
        return (
            f"{len(unpaid):,} requests to {self.settings.endpoint.url} ({total - len(unpaid):,} more are cached): "
            f"about {prompt_tokens:,} prompt tokens and {outputs} output tokens.{more}"
        )

    def _asks_for_logprobs(self) -> bool:
        """The endpoint's own `logprobs` goes first. Hosted reasoning models reject the request."""
        params = self.settings.endpoint.params
        reasons = params.get("reasoning_effort") not in (None, "none")
        return self.settings.constrained and not reasons and not params.keys() & {"logprobs", "top_logprobs"}

    def _gives_logprobs(self, task: Task, examples: Sequence[Example]) -> bool:
        """The test set's first reply decides, so that every chunk of a run has the same decodings."""
        for example in getattr(task, "test", examples):
            prompt, limit, _ = self._asked(task, example)
            reply = self.client.reply(self._request(prompt, limit), self._asks_for_logprobs())
            if reply["text"].strip():
                return bool(reply.get("logprobs"))
        return False

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        prompts, limits, cuts = zip(*(self._asked(task, example) for example in examples), strict=True)
        has_options = bool(task.format.options(examples[0].fields))
        replies = self._replies(prompts, limits, has_options and self._asks_for_logprobs())
        free = [_free_answer(task, *row) for row in zip(examples, prompts, cuts, replies, strict=True)]
        if has_options and self.settings.constrained and self._gives_logprobs(task, examples):
            return [*free, *(_constrained_answer(task, answer) for answer in free)]
        return free


def _free_answer(task: Task, example: Example, prompt: Prompt, was_cut: bool, reply: Reply) -> Answer:
    blocked = reply.get("blocked", False)
    prediction, valid = task.format.parse(example.fields, reply["text"])
    return ServerAnswer(
        example,
        prediction,
        valid and not blocked,
        "free",
        prompt=prompt.with_slots("\n\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt.messages())),
        output=reply["text"],
        scores=option_scores(reply.get("logprobs", []), task.format.options(example.fields)),
        prompt_tokens=reply["prompt_tokens"],
        output_tokens=reply["output_tokens"],
        prompt_cut=was_cut,
        hit_limit=reply["hit_limit"],
        blocked=blocked,
    )


def _constrained_answer(task: Task, free: Answer) -> Answer:
    """The likeliest option. Without scores, the free answer stands."""
    if not free.scores:
        return replace(free, decoding="constrained")
    best = max(free.scores, key=free.scores.__getitem__)
    prediction, valid = task.format.parse(free.example.fields, best)
    return replace(free, prediction=prediction, valid=valid, decoding="constrained", output=best, hit_limit=False)
