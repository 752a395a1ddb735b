"""`zero-shot` and `few-shot` on a model behind an OpenAI-compatible server."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property, partial

from datamodules.examples import Example
from datamodules.prompts import cut
from datamodules.task import Task
from lit_modules.baselines.chat_client import ChatClient, Request
from lit_modules.system import Answer, System

CHARACTERS_PER_TOKEN = 4
"""An estimate, since the server's tokenizer is unknown."""


def _token_ends(text: str) -> range:
    return range(CHARACTERS_PER_TOKEN, len(text) + CHARACTERS_PER_TOKEN, CHARACTERS_PER_TOKEN)


class ApiModel(System):
    needs_model = False

    @cached_property
    def client(self) -> ChatClient:
        return ChatClient(self.settings.endpoint, self.settings.requests)

    def _request(self, task: Task, example: Example) -> tuple[Request, bool]:
        whole = task.prompt(example)
        budget = task.settings.text_tokens or self.settings.max_length
        prompt = whole.shortened(partial(cut, budget=budget, token_ends=_token_ends))
        # No token is shorter than a byte, so any legal answer fits.
        longest = task.format.longest(example.fields, lambda pieces, first: max(len(p.encode()) for p in pieces))
        params = self.settings.endpoint.params
        ours = {"temperature": 0}
        if "max_completion_tokens" not in params:
            ours["max_tokens"] = max(longest + 1, task.settings.max_new_tokens)
        request = {**ours, **params, "model": self.settings.model, "messages": prompt.messages()}
        return {name: value for name, value in request.items() if value is not None}, prompt != whole

    def plan(self) -> str:
        total = prompt_tokens = 0
        output_tokens: float = 0
        unpaid = set()
        for task in self.tasks.values():
            for example in task.test:
                request, _ = self._request(task, example)
                total += 1
                if (path := self.client.cache_path(request)) not in unpaid and not path.exists():
                    unpaid.add(path)
                    prompt_tokens += sum(len(_token_ends(turn["content"])) for turn in request["messages"])
                    output_tokens += request.get("max_tokens") or request.get("max_completion_tokens") or float("inf")
        outputs = "no limit on" if output_tokens == float("inf") else f"at most {output_tokens:,}"
        return (
            f"{len(unpaid):,} requests to {self.settings.endpoint.url} ({total - len(unpaid):,} more are cached): "
            f"about {prompt_tokens:,} prompt tokens and {outputs} output tokens."
        )

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        requests = [self._request(task, example) for example in examples]
        distinct = {self.client.cache_path(request): request for request, _ in requests}
        pool = ThreadPoolExecutor(self.settings.requests.concurrency)
        try:
            for future in as_completed([pool.submit(self.client.reply, request) for request in distinct.values()]):
                future.result()
                self.on_progress(1)
        finally:
            pool.shutdown(cancel_futures=True)  # Requests under way are paid for, so they may finish.
        answers = []
        for example, (request, was_cut) in zip(examples, requests, strict=True):
            details = dict(self.client.reply(request))
            prompt = "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in request["messages"])
            answers.append(
                Answer.parsed(
                    task,
                    example,
                    str(details.pop("text")),
                    "free",
                    prompt=prompt,
                    prompt_cut=was_cut,
                    **details,
                )
            )
        return answers
