"""The methods that train nothing, on a model behind an OpenAI-compatible server."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property, partial
from typing import Any

from datamodules.examples import Example
from datamodules.files.media import data_url, open_photo
from datamodules.prompts import MARK, Prompt, Slot, cut
from datamodules.task import Task
from lit_modules.baselines.chat_client import ChatClient, Reply, Request
from lit_modules.features.summaries import needed_items
from lit_modules.system import Answer, System

CHARACTERS_PER_TOKEN = 4
"""An estimate, since the server's tokenizer is unknown."""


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


class ApiModel(System):
    needs_model = False

    @cached_property
    def client(self) -> ChatClient:
        return ChatClient(self.settings.endpoint, self.settings.requests)

    def _asked(self, task: Task, example: Example) -> tuple[Prompt, int, bool]:
        """The prompt, its answer's limit, and whether it was cut."""
        whole, budget = task.prompt(example), task.settings.text_tokens or self.settings.max_length
        prompt = whole.shortened(partial(cut, budget=budget, token_ends=_token_ends, each=task.settings.field_tokens))
        # No token is shorter than a byte, so any legal answer fits.
        longest = task.format.longest(example.fields, lambda pieces, first: max(len(p.encode()) for p in pieces))
        return prompt, max(longest + 1, task.settings.max_new_tokens), prompt != whole

    def _request(self, prompt: Prompt, limit: int) -> Request:
        params, slots = self.settings.endpoint.params, iter(prompt.slots())
        ours = {"temperature": 0} | ({} if "max_completion_tokens" in params else {"max_tokens": limit})
        turns = [
            {**turn, "content": _content(turn["content"], slots)} if prompt.slots() else turn
            for turn in prompt.messages()
        ]
        request = {**ours, **params, "model": self.settings.model, "messages": turns}
        return {name: value for name, value in request.items() if value is not None}

    def _replies(self, prompts: Sequence[Prompt], limits: Sequence[int]) -> list[Reply]:
        def ask(prompt: Prompt, limit: int) -> Reply:
            return self.client.reply(self._request(prompt, limit))

        asked, pool = list(zip(prompts, limits, strict=True)), ThreadPoolExecutor(self.settings.requests.concurrency)
        self.client  # noqa: B018  Made once, before the threads need it.
        try:
            futures = {pair: pool.submit(ask, *pair) for pair in dict.fromkeys(asked)}
            for future in as_completed(futures.values()):
                future.result()
                self.on_progress(1)
        finally:
            pool.shutdown(cancel_futures=True)  # Requests under way are paid for, so they may finish.
        return [futures[pair].result() for pair in asked]

    def reply(self, prompts: Sequence[Prompt], limit: int) -> list[str]:
        return [reply["text"].strip() for reply in self._replies(prompts, [limit] * len(prompts))]

    def plan(self) -> str:
        total = prompt_tokens = 0
        output_tokens: float = 0
        unpaid = set()
        for task in self.tasks.values():
            for example in task.test:
                prompt, limit, _ = self._asked(task, example)
                request = self._request(prompt, limit)
                total += 1
                if (path := self.client.cache_path(request)) not in unpaid and not path.exists():
                    unpaid.add(path)
                    prompt_tokens += sum(len(_token_ends(turn["content"])) for turn in prompt.messages())
                    output_tokens += request.get("max_tokens") or request.get("max_completion_tokens") or float("inf")
        outputs = "no limit on" if output_tokens == float("inf") else f"at most {output_tokens:,}"
        unseen = sum(len(items) for task in self.tasks.values() for items in needed_items(task, task.test).values())
        more = f" Photos and summaries of {unseen:,} items come on top, unless cached." if unseen else ""
        return (
            f"{len(unpaid):,} requests to {self.settings.endpoint.url} ({total - len(unpaid):,} more are cached): "
            f"about {prompt_tokens:,} prompt tokens and {outputs} output tokens.{more}"
        )

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        prompts, limits, cuts = zip(*(self._asked(task, example) for example in examples), strict=True)
        answers = []
        for example, prompt, was_cut, reply in zip(
            examples, prompts, cuts, self._replies(prompts, limits), strict=True
        ):
            details = dict(reply)
            text = prompt.with_slots("\n\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt.messages()))
            answers.append(
                Answer.parsed(
                    task, example, str(details.pop("text")), "free", prompt=text, prompt_cut=was_cut, **details
                )
            )
        return answers
