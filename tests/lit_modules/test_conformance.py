"""Each model family trains, scores, generates, merges and exports as plain transformers with PEFT does in float32."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import benchmarks
from tests.lit_modules import reference
from tests.lit_modules.families import CHATS, END, FAMILIES, ROPE_SWITCH, build

RATE, STEPS = 0.01, 2


def reference_losses(base, family):
    chat = CHATS[family.chat]
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = reference.load(base)
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", exclude_modules=list(family.unadapted))
    model = get_peft_model(model, config).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, RATE)
    for _ in range(STEPS):
        taught = []
        for row in reference.ROWS[:4]:
            prompt = reference.prompt_of(chat, row)
            steps, following = reference.answer_steps(model, tokenizer, prompt, chat.space + row["label"])
            taught += [*steps, following[END]]
        loss = -torch.stack(taught).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_equals_plain_transformers_with_peft(name):
    family = FAMILIES[name]
    base = build(name)
    run = reference.run_on_pairs(model=base, epochs=STEPS, learning_rate=RATE, schedule="constant", warmup=0)
    assert run["engine"]["path"] == family.path
    losses = [row["train/loss"] for row in run["card"]["history"]]
    assert losses == pytest.approx(list(reference_losses(base, family)), abs=1e-3)

    trained = run["results"][0]["checkpoint"]
    model = reference.load(base, trained)
    reference.assert_samples(run, model, base, CHATS[family.chat])
    reference.assert_export(run, model)
    if name == "Phi-3":
        short, near, long = sorted({sample["prompt_tokens"] for sample in run.samples()})
        assert short < near < ROPE_SWITCH < min(near + 8, long)

    other = reference.random_adapter(reference.load(base), "other", exclude_modules=list(family.unadapted))
    merged = reference.updates(base, benchmarks.merge([trained, other]))
    first, second = (reference.updates(base, parent) for parent in (trained, other))
    torch.testing.assert_close(merged, {key: (first[key] + second[key]) / 2 for key in first}, atol=1e-5, rtol=1e-4)


def test_the_docs_list_what_this_suite_covers():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    table = page.partition("| Family |")[2].partition("\n\n")[0].splitlines()[2:]
    listed = [[cell.strip(" `") for cell in line.split("|")[1:4]] for line in table]
    assert listed == [[name, family.chat, family.path] for name, family in FAMILIES.items()]
