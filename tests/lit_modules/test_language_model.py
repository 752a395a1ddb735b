"""The whole module, from examples to answers, against plain transformers with PEFT."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_modules.learner import rate_factor
from lit_modules.objectives import token_weights
from lit_modules.pretrained import locate


def plain_model(name, adapter=None):
    folder = locate(name).folder
    model = AutoModelForCausalLM.from_pretrained(folder)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval(), AutoTokenizer.from_pretrained(
        folder
    )


@pytest.mark.parametrize("model", ["random:llama", "random:gpt2"])
@pytest.mark.parametrize("task", ["esci", "queryner", "descriptions"])
def test_samples_of_a_trained_adapter_are_what_peft_gives(smoke, model, task):
    run = smoke(task, model=model, limit=4, validation_size=0, learning_rate=0.01, set={"no_repeat": None})
    plain, tokenizer = plain_model(model, run["results"][0]["checkpoint"])
    free = [sample for sample in run.samples() if sample["decoding"] == "free"]
    assert len(free) == 4
    for sample in free:
        ids = tokenizer(sample["prompt"], add_special_tokens=False, return_tensors="pt")
        assert ids["input_ids"].shape[1] == sample["prompt_tokens"]
        written = plain.generate(**ids, max_new_tokens=sample["output_tokens"], do_sample=False)[
            0, sample["prompt_tokens"] :
        ]
        assert tokenizer.decode(written).removesuffix("</s>").split("\n\n")[0] == sample["output"].split("\n\n")[0]
        for label, score in (sample["scores"] or {}).items() if tokenizer.chat_template else ():
            whole = tokenizer(f"{sample['prompt']}{label}</s>", add_special_tokens=False, return_tensors="pt")[
                "input_ids"
            ]
            steps = plain(whole).logits[0, :-1].log_softmax(-1).gather(1, whole[0, 1:, None])
            assert score == pytest.approx(steps[sample["prompt_tokens"] - 1 :].sum().item(), abs=1e-4)
    assert all(sample["valid"] for sample in run.samples() if sample["decoding"] == "constrained")


@pytest.mark.parametrize("model", ["random:llama", "random:gpt2"])
@pytest.mark.parametrize("settings", [{}, {"engine": {"pack_tokens": 1}}, {"gradient_checkpointing": True}])
def test_the_loss_is_the_mean_over_answer_tokens_however_the_step_is_packed(planned, tmp_path, model, settings):
    run = planned("queryner", model=model, **settings)
    system, examples = run.system, run.data.tasks["queryner"].train.take(range(8))
    system.start_learning()
    for weight in system.trainable().values():
        weight.data.normal_(std=0.05)
    system.save(tmp_path / "adapter")
    system.train()
    for module in system.backbone.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    loss = sum(system.losses(examples))

    plain, tokenizer = plain_model(model, tmp_path / "adapter")
    theirs = [weight.requires_grad_() for name, weight in plain.named_parameters() if "lora_" in name]
    prompts, answers = system.supervised(examples)
    assert all(answer[-1] == tokenizer.eos_token_id for answer in answers)
    width = max(len(p + a) for p, a in zip(prompts, answers, strict=True))
    ids = torch.tensor([(p + a + [0] * width)[:width] for p, a in zip(prompts, answers, strict=True)])
    labels = torch.tensor(
        [([-100] * len(p) + a + [-100] * width)[:width] for p, a in zip(prompts, answers, strict=True)]
    )
    expected = plain(input_ids=ids, labels=labels).loss
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    for mine, other in zip(system.trainable().values(), theirs, strict=True):
        torch.testing.assert_close(mine.grad, other.grad, atol=1e-4, rtol=1e-3)


def test_a_tuned_model_without_a_pad_token_learns_to_stop(smoke, tmp_path):
    model, tokenizer = plain_model("random:llama")
    tokenizer.pad_token = None
    model.lm_head.weight.data *= 4  # LoRA leaves the head alone, and this one is too faint to be sure of a token.
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    free = smoke(model=tmp_path / "model", train_size=96, epochs=3, learning_rate=0.01, validation_size=0)["results"][0]
    assert free["metrics"]["valid_ratio"]["value"] == 1
    assert free["outputs_at_limit"] == 0


def test_dropout_is_on_only_while_fitting_and_precision_is_kept(planned, monkeypatch):
    run = planned(dtype="bfloat16", epochs=2, lora={"dropout": 0.1})
    model, seen = run.system.backbone.model, set()
    monkeypatch.setattr(run.system, "prepare", lambda _: None)
    kinds = set()

    def watch(module, _):
        seen.add((torch.is_grad_enabled(), module.training))
        kinds.update(weight.dtype for weight in run.system.trainable().values() if module.training)

    model.model.layers[0].mlp.register_forward_pre_hook(watch)
    run.carry_out()
    assert seen == {(True, True), (False, False)}
    assert kinds == {torch.float32}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert model.dtype == torch.bfloat16


def test_the_paper_profile_trains_an_8_bit_model(planned, monkeypatch):
    run = planned(
        profile="paper",
        model="random:llama",
        data="demo",
        train_size=16,
        limit=4,
        validation_size=2,
        learning_rate=0.01,
    )
    monkeypatch.setattr(run.system, "prepare", lambda _: None)
    layer = run.system.backbone.model.model.layers[0].mlp.up_proj
    before = layer.weight.data.clone()
    losses = [row["train/loss"] for row in run.carry_out()["card"]["history"] if "train/loss" in row]
    assert run.system.runner.max_tree_length > 1500
    assert before.dtype == torch.int8
    assert torch.equal(layer.weight.data, before)
    assert len(losses) == 6
    assert losses[-1] < losses[0] - 0.5


def test_each_task_of_a_mix_counts_by_its_examples(planned):
    tasks = planned("esci,descriptions").data.tasks
    examples = tasks["esci"].train.take([0, 1, 2]) + tasks["descriptions"].train.take([0])
    assert token_weights(examples, [2, 2, 2, 100]) == pytest.approx([0.75 / 6] * 3 + [0.25 / 100])


def test_the_rate_warms_up_and_follows_a_cosine(planned):
    settings = planned(warmup=0.2).settings
    assert [rate_factor(settings, step, 10) for step in (0, 1, 2, 6)] == pytest.approx([0.5, 1, 1, 0.5])
