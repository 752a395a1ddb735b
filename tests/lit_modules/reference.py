"""A small table of labelled pairs, and what plain transformers with PEFT makes of it, one row at a time."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import benchmarks
from tests.lit_modules.families import END, INSTRUCTION, LABELS

SPLITS = ["train"] * 4 + ["test"] * 3 + ["validation"]
ROWS = [
    {
        "query": f"kettle {number}",
        "title": "red" + " big" * size,
        "label": LABELS[number % 4],
        "split": SPLITS[number],
    }
    for number, size in enumerate((0, 3, 12, 16, 1, 5, 18, 2))
]


def run_on_pairs(**settings):
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    prompt = {"instruction": INSTRUCTION, "input": ["Query: {query}", "Product: {title}"], "cue": "Label:"}
    given = {"profile": "smoke", "prompt": prompt, "floors": [], "validation_size": 0, "device": "cpu"}
    return benchmarks.run(task="esci", data="pairs.jsonl", **given | settings)


def prompt_of(chat, row):
    return chat.prompt.format(f"{INSTRUCTION}\n\nQuery: {row['query']}\nProduct: {row['title']}")


def load(base, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(base)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def random_adapter(model, folder, **options):
    """As PEFT saves it, with every trained weight moved away from its start."""
    torch.manual_seed(sum(folder.encode()))
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    adapted = get_peft_model(model, LoraConfig(**options))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    adapted.save_pretrained(folder)
    return folder


def updates(base, adapter):
    before = load(base).state_dict()
    after = load(base, adapter).merge_and_unload().state_dict()
    return {name: after[name] - before[name] for name in before}


def ids_of(tokenizer, text):
    """A chat template writes its own start token. Without one, the tokenizer adds it."""
    if tokenizer.chat_template:
        return torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    return torch.tensor([tokenizer.encode(text.removeprefix("<s>"))])


def answer_steps(model, tokenizer, prompt, answer):
    """The log-probabilities of the answer's tokens, and those of every token that could follow it."""
    start = ids_of(tokenizer, prompt).shape[1]
    ids = ids_of(tokenizer, prompt + answer)
    steps = model(input_ids=ids, use_cache=False).logits[0].log_softmax(-1)
    return steps[start - 1 : -1].gather(1, ids[0, start:, None])[:, 0], steps[-1]


@torch.no_grad()
def assert_samples(run, model, tokenizer_folder, chat):
    """The run's prompts, label scores and free outputs are those of `model`."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    line_breaks = [tokenizer.encode(text)[-1] for text in ("a\n", "a\n\n")]
    stops = sorted({END, *([] if chat.template else line_breaks)})
    samples = [sample for sample in run.samples() if sample["decoding"] == "free"]
    assert len(samples) == 3
    for sample in samples:
        prompt = prompt_of(chat, sample["inputs"])
        assert sample["prompt"] == prompt
        for label in LABELS:
            steps, following = answer_steps(model, tokenizer, prompt, chat.space + label)
            expected = steps.sum() + following[stops].logsumexp(0)
            assert sample["scores"][label] == pytest.approx(expected.item(), abs=2e-4)
        ids = ids_of(tokenizer, prompt)
        written = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=sample["output_tokens"]
        )
        text = tokenizer.backend_tokenizer.decode(written[0, ids.shape[1] :].tolist(), False)
        assert text.removesuffix("</s>") == sample["output"]


@torch.no_grad()
def assert_export(run, model):
    benchmarks.export(run.folder, out="exported")
    ids = torch.arange(3, model.config.vocab_size, 7).flip(0)[None]
    torch.testing.assert_close(load("exported")(ids).logits, model(input_ids=ids).logits, atol=2e-4, rtol=1e-4)
