"""The engine beside plain transformers with PEFT, on Llama-2-7B's shape with random weights. Nothing is downloaded."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from statistics import median
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig

from benchmarks.speed.ceiling import Operations, ceiling, clock
from lit_modules.engine.generate import generate
from lit_modules.engine.runner import Runner
from lit_modules.engine.score import answer_losses
from lit_modules.engine.sequence import Sequence
from lit_modules.engine.sizes import Sizes, activation_bytes, sizes_for
from lit_modules.engine.tree import Tokens
from lit_modules.llm.linear import fuse_adapter
from lit_modules.quantization import prepare_for_peft

HEADER = ["work", "ours, s", "plain, s", "times ours", "of ceiling", "agreement"]
LLAMA_2_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000}
INSTRUCTION = 72
QUERY = 8
PRODUCT = 48
PRODUCTS_PER_QUERY = 8
ANSWER = 32
STEP = 8
"""In tokens and rows, about as in ESCI."""


def default_sizes(config: LlamaConfig, device: torch.device, dtype: torch.dtype) -> Sizes:
    """As a run would choose them. A GPU's need none of the settings' packages."""
    if device.type == "cuda":
        sizes = sizes_for(torch.cuda.mem_get_info()[0], activation_bytes(config, dtype.itemsize))
        return SimpleNamespace(**sizes, drafts=True)
    from lit_modules.settings import EngineSettings

    return EngineSettings()


class Race:
    def __init__(
        self, config: LlamaConfig, device: torch.device, dtype: torch.dtype, rows: int, batch_size: int
    ) -> None:
        with device:
            self.model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self.device = device
        self.batch_size = batch_size
        self.runner = Runner(self.model, default_sizes(config, device, dtype))
        self.operations = Operations(self.runner)
        tokens = partial(Random(0).choices, range(3, config.vocab_size))
        instruction = tokens(k=INSTRUCTION)
        queries = [tokens(k=QUERY) for _ in range(rows)]
        self.prompts = [instruction + queries[row // PRODUCTS_PER_QUERY] + tokens(k=PRODUCT) for row in range(rows)]
        self.answers = [tokens(k=2) for _ in range(rows)]

    def our_writing(self, limit: int) -> list[Tokens]:
        sequences = [Sequence(prompt, limit, lambda tokens: False) for prompt in self.prompts]
        list(generate(self.runner, sequences, []))
        return [sequence.tokens for sequence in sequences]

    def plain_writing(self, limit: int) -> list[Tokens]:
        self.runner.use_attention(ours=False)
        self.model.generation_config = GenerationConfig(max_new_tokens=limit, pad_token_id=0)
        batches = self.runner.tensor(self.prompts).split(self.batch_size)
        written = (
            self.model.generate(input_ids=batch, attention_mask=torch.ones_like(batch))[:, -limit:] for batch in batches
        )
        return [row for batch in written for row in batch.tolist()]

    def training(self, ours: bool) -> list[float]:
        """Each step's loss, with its gradients. The optimiser is left out, being the same for both."""
        losses = []
        for start in range(0, len(self.prompts), STEP):
            prompts = self.prompts[start : start + STEP]
            answers = self.answers[start : start + STEP]
            total = torch.zeros((), device=self.device)
            for loss in self._our_losses(prompts, answers) if ours else [self._plain_loss(prompts, answers)]:
                loss.backward()
                total += loss.detach()
            losses.append(round(total.item(), 2))
        return losses

    def _our_losses(self, prompts: list[Tokens], answers: list[Tokens]) -> Iterator[torch.Tensor]:
        return answer_losses(self.runner, prompts, answers, [1 / sum(map(len, answers))] * len(answers))

    def _plain_loss(self, prompts: list[Tokens], answers: list[Tokens]) -> torch.Tensor:
        self.runner.use_attention(ours=False)
        ids = self.runner.tensor([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
        labels = ids.masked_fill(torch.arange(ids.shape[1], device=self.device) < len(prompts[0]), -100)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.model.dtype == torch.bfloat16):
            return self.model(input_ids=ids, labels=labels, use_cache=False).loss

    def _timed(self, work: Callable[[], list], repeats: int) -> tuple[float, float, list]:
        """The median seconds after a run to warm up, the operations of one run, and its outputs."""
        before = self.operations.total
        outputs = work()
        seconds = []
        operations = self.operations.total - before
        for _ in range(repeats):
            start = clock(self.device)
            work()
            seconds.append(clock(self.device) - start)
        return median(seconds), operations, outputs

    def rows(self, repeats: int) -> Iterator[list[str]]:
        from peft import LoraConfig, get_peft_model

        peak = ceiling(self.device, self.model.dtype)

        def row(work: str, ours: tuple[float, float, list], plain: tuple[float, float, list]) -> list[str]:
            same = sum(first == second for first, second in zip(ours[2], plain[2], strict=True)) / len(ours[2])
            return [
                work,
                f"{ours[0]:.2f}",
                f"{plain[0]:.2f}",
                f"{plain[0] / ours[0]:.2f}",
                f"{ours[1] / ours[0] / peak:.0%}",
                f"{same:.0%}",
            ]

        limits = {"choose a label": 1, f"write {ANSWER} tokens": ANSWER}
        plain = {work: self._timed(partial(self.plain_writing, limit), repeats) for work, limit in limits.items()}
        prepare_for_peft()
        adapted = get_peft_model(self.model, LoraConfig(r=16, target_modules="all-linear"))
        plain_training = self._timed(partial(self.training, False), repeats)
        fuse_adapter(self.model)
        training = self._timed(partial(self.training, True), repeats)
        adapted.unload()
        self.runner.fuse()  # A run does this before it predicts, and the stock blocks cannot work after it.
        for work, limit in limits.items():
            yield row(work, self._timed(partial(self.our_writing, limit), repeats), plain[work])
        yield row("train LoRA", training, plain_training)


def shape_race(layers: int, rows: int, batch_size: int, repeats: int, dtype: str = "bfloat16") -> list[list[str]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = LlamaConfig(num_hidden_layers=layers, **LLAMA_2_7B)
    return list(Race(config, device, getattr(torch, dtype), rows, batch_size).rows(repeats))
