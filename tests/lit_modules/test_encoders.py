"""`encoder` has the logits and the gradients of plain transformers, and chooses its recipe by the task."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from lightning import Callback
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from lit_modules import fused
from lit_modules.encoders import recipes
from lit_modules.encoders.forward import PackedForward, Row, StockForward, fastest_forward
from lit_modules.encoders.settings import EncoderSettings
from lit_modules.fused import FusedLinear

SIZE = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def network(family, tags, **options):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **SIZE, num_labels=3, initializer_range=0.2, **options)
    auto_class = tf.AutoModelForTokenClassification if tags else tf.AutoModelForSequenceClassification
    model = auto_class.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias") or "Norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def random_rows(tags):
    return [
        Row(torch.randint(4, 50, (length,)).tolist(), [0, 0] + [1] * (length - 2), [1, length - 1] if tags else None)
        for length in (9, 9, 6, 3, 9)
    ]


def one_by_one(model, rows):
    lines = []
    for row in rows:
        types = {"token_type_ids": torch.tensor([row.type_ids])} if model.config.type_vocab_size > 1 else {}
        logits = model(torch.tensor([row.token_ids]), **types).logits
        lines.append(logits[0, row.word_starts] if row.word_starts else logits)
    return torch.cat(lines)


@pytest.mark.parametrize("prepack", [False, True])
@torch.no_grad()
def test_fused_layers_equal_plain_ones(prepack):
    first = nn.Linear(8, 6)
    second = nn.Linear(8, 4)
    x = torch.randn(5, 8)
    other = torch.randn(5, 10)
    plain = torch.cat([first(x), second(x)], 1)
    layer = FusedLinear(first, second, dtype=torch.float32, prepack=prepack)
    torch.testing.assert_close(layer(x), plain)
    torch.testing.assert_close(layer(x, "gelu"), functional.gelu(plain))
    torch.testing.assert_close(layer(x, "swish"), functional.silu(plain))
    torch.testing.assert_close(layer.add(x, other), plain + other)
    torch.testing.assert_close(layer.multiply(x, other), plain * other)
    unbiased = nn.Linear(8, 10, bias=False)
    layer = FusedLinear(unbiased, dtype=torch.float32, prepack=prepack)
    torch.testing.assert_close(layer.add(x, other), unbiased(x) + other)


@pytest.mark.parametrize("tags", [False, True])
@pytest.mark.parametrize(("family", "types"), [("bert", 2), ("xlm-roberta", 1)])
def test_packed_rows_have_the_logits_and_gradients_of_transformers(family, types, tags, monkeypatch):
    model = network(family, tags, type_vocab_size=types)
    rows = random_rows(tags)
    assert fastest_forward(model, rows) is PackedForward
    expected = one_by_one(model, rows)
    weights = list(model.parameters())
    gradients = torch.autograd.grad(expected.square().sum(), weights)
    for kind in (PackedForward, StockForward):
        logits = kind(model, torch.float32)(rows)
        torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-4)
        ours = torch.autograd.grad(logits.square().sum(), weights, materialize_grads=True)
        torch.testing.assert_close(ours, gradients, atol=2e-4, rtol=1e-3)

        rounded = kind(model, torch.bfloat16)(rows)
        torch.testing.assert_close(rounded, expected, atol=0.15, rtol=0)
        ours = torch.autograd.grad(rounded.square().sum(), weights, materialize_grads=True)
        flat = [torch.cat([part.flatten() for part in parts]) for parts in (ours, gradients)]
        assert functional.cosine_similarity(*flat, dim=0) > 0.99
    with torch.no_grad():
        torch.testing.assert_close(PackedForward(model, torch.bfloat16)(rows), expected, atol=0.15, rtol=0)
        # Not every CPU packs bfloat16, so the packed kernels also run in float32.
        monkeypatch.setattr(fused, "prepacks", lambda weight: True)
        torch.testing.assert_close(PackedForward(model, torch.float32)(rows), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("family", "options"), [("bert", {"hidden_act": "relu"}), ("distilbert", {}), ("mpnet", {})])
def test_another_architecture_takes_the_stock_pass(family, options):
    assert fastest_forward(network(family, False, **options), random_rows(False)) is StockForward


def samples_of(run):
    return [sample for sample in run.samples() if sample["system"] == "encoder"]


def plain_logits(run):
    tokenizer = tf.AutoTokenizer.from_pretrained("model")
    model = tf.AutoModelForSequenceClassification.from_pretrained("model").requires_grad_(False)
    for sample in samples_of(run):
        pair = (sample["inputs"]["query"], sample["inputs"]["title"])
        yield sample, model(**tokenizer(*pair, return_token_type_ids=True, return_tensors="pt")).logits[0]


def test_an_export_scores_pairs_in_plain_transformers_as_the_run_did(smoke, cli):
    run = smoke(method="encoder", floors=[], out="run")
    assert cli("export", "run", "--out", "model")[0] == 0
    labels = tf.AutoConfig.from_pretrained("model").id2label.values()
    for sample, logits in plain_logits(run):
        assert sample["scores"] == pytest.approx(
            dict(zip(labels, logits.log_softmax(0).tolist(), strict=True)), abs=1e-5
        )


def test_an_interrupted_run_ends_with_the_same_weights(smoke, monkeypatch):
    class Interrupt(Callback):
        def on_train_batch_start(self, trainer, module, step, index):
            if step.number == 3:
                raise KeyboardInterrupt

    settings = {"method": "encoder", "floors": [], "batch_size": 4, "epochs": 2, "frozen_share": 0.5}
    whole = smoke("attributes", **settings)
    Path("again").mkdir()
    monkeypatch.chdir("again")
    with pytest.raises(KeyboardInterrupt):
        smoke("attributes", **settings, callbacks=[Interrupt()])
    assert list(Path("checkpoints").glob("*.resume"))
    assert smoke("attributes", **settings)["card"]["weights"] == whole["card"]["weights"]


def test_the_head_has_its_own_rate_and_the_lower_layers_none(planned):
    system = planned(method="encoder", frozen_share=0.5).system
    rates = {weight: group["lr"] for group in system._optimizer().param_groups for weight in group["params"]}
    lower, upper = (layer.output.dense.weight for layer in system.network.bert.encoder.layer)
    assert [rates.get(weight) for weight in (lower, upper, system.network.classifier.weight)] == [None, 1e-3, 2e-3]


def test_it_learns_to_tag_and_predicts_as_it_was_scored(smoke, cli):
    run = smoke("queryner", method="encoder", train_size=320, epochs=5, learning_rate=5e-3, floors=[], out="run")
    assert run.method_results[0]["metrics"]["f1"]["value"] > 0.8
    samples = samples_of(run)
    queries = [sample["inputs"]["query"] for sample in samples] + ["lamp " * 200]
    Path("new.jsonl").write_text("".join(json.dumps({"query": query}) + "\n" for query in queries))
    assert cli("predict", "run", "--input", "new.jsonl", "--out", "answers.jsonl")[0] == 0
    *predictions, long = [json.loads(line)["prediction"] for line in Path("answers.jsonl").read_text().splitlines()]
    assert predictions == [sample["prediction"] for sample in samples]
    assert len(long) == 200


def test_an_export_gives_the_grades_as_its_card_says(smoke, cli):
    run = smoke("relevance", method="encoder", floors=[], out="run")
    assert cli("export", "run", "--out", "model")[0] == 0
    assert "lowest + spread * sigmoid(logit)" in Path("model/README.md").read_text()
    head = load_file("model/head.safetensors")
    for sample, logits in plain_logits(run):
        assert sample["prediction"] == pytest.approx(
            float(head["lowest"] + head["spread"] * logits.sigmoid()), abs=1e-5
        )


def test_a_model_without_a_recipe_gets_its_rate_from_validation(smoke):
    run = smoke(method="encoder", floors=[], set=["learning_rate=null"])
    cards = [json.loads(path.read_text()) for path in Path("checkpoints").glob("*/card.json")]
    assert sorted(card["training"]["learning_rate"] for card in cards) == recipes.SEARCHED_RATES
    assert run["card"]["validation_score"] == max(card["validation_score"] for card in cards)


def test_the_recipe_follows_the_task_its_language_and_its_size(loaded):
    settings = EncoderSettings(method="encoder", module="")
    pairs = loaded("esci", train_size=64)
    chosen = recipes.open_settings(settings, pairs)
    assert chosen["model"] == "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert chosen["epochs"] == recipes.MAX_EPOCHS
    assert "search" not in chosen
    assert recipes.open_settings(settings, loaded("queryner"))["model"] == "sentence-transformers/all-MiniLM-L6-v2"
    Path("pairs.csv").write_text("query,title,label\n" + "".join(f"ケトル {n},電気ケトル,Exact\n" for n in range(20)))
    assert "mmarco" in recipes.open_settings(settings, loaded("esci", data="pairs.csv"))["model"]
    pairs.settings = pairs.settings.model_copy(update={"locale": "es"})
    assert "mmarco" in recipes.open_settings(settings, pairs)["model"]
    given = recipes.open_settings(settings.model_copy(update={"model": "mine", "learning_rate": 1e-5}), pairs)
    assert given["learning_rate"] == 1e-5
    assert "search" not in given
