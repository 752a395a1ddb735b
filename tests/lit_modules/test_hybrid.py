"""Bundle-LLM, per-candidate and the conventional bundle models."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import benchmarks
from benchmarks.runs.explain import OPENING
from benchmarks.runs.reopen import reopened
from datamodules.prompts import Slot
from lit_modules.bundlers.base import Sets, set_loss
from lit_modules.pretrained import locate


def samples(run):
    return [sample for sample in run.samples() if sample["system"] == run.settings.method]


def score(run, number=0):
    return run["results"][number]["metrics"]["hit_rate"]["value"]


def planted(folder, marked_share=0.1):
    """Titles that say nothing. Only an item's media vector tells whether it is ever an answer."""
    chance, count = random.Random(0), 400
    folder.mkdir()
    (folder / "item_info.json").write_text(json.dumps({n: {"title": str(chance.random())[2:6]} for n in range(count)}))
    marked = range(int(count * marked_share))
    vectors = torch.randn(count, 8, generator=torch.Generator().manual_seed(0)) / 10
    vectors[: len(marked), 0] += 1
    torch.save(vectors, folder / "content_feature.pt")
    (folder / "bi_train.txt").write_text(
        "".join(f"{n}, {', '.join(map(str, chance.sample(marked[:30], 2)))}\n" for n in range(256))
    )
    for start, name in ((300, "valid"), (400, "test")):  # Their targets are in no training bundle.
        (folder / f"bi_{name}_input.txt").write_text(
            "".join(f"{start + n}, {chance.choice(marked[:30])}\n" for n in range(100))
        )
        (folder / f"bi_{name}_gt.txt").write_text(
            "".join(f"{start + n}, {chance.choice(marked[30:])}\n" for n in range(100))
        )
    return folder


def test_the_second_stage_finds_an_answer_planted_in_the_features_and_leaves_lora_alone(smoke, tmp_path):
    settings = {
        "data": planted(tmp_path / "planted"),
        "candidates": 2,
        "negatives": "uniform",
        "train_size": 256,
        "limit": 100,
        "batch_size": 16,
        "learning_rate": 0.003,
        "validation_size": 0,
        "floors": [],
        "prompt": {"instruction": "", "input": ["{letter}{candidates}"]},
        "fusion": {"modalities": ["text", "media"], "epochs": 6, "learning_rate": 0.01},
    }
    text, both = smoke("bundles", stages=["text"], **settings), smoke("bundles", **settings)
    assert score(text, 1) < 0.65 < 0.85 < score(both, 1)
    first, second = (Path(run["results"][0]["checkpoint"]) for run in (text, both))
    assert both["card"]["parents"] == [first.name]
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (first, second))
    assert all(before[name].equal(after[name]) for name in before | after)
    assert any(weight.any() for name, weight in before.items() if "lora_B" in name)
    assert "<fused" not in samples(text)[0]["prompt"]


@pytest.mark.parametrize("model", ["random:llama", "random:gpt2"])
def test_per_candidate_scores_are_those_of_plain_peft_on_the_same_embeddings(smoke, planned, model):
    settings = {
        "method": "per-candidate",
        "model": model,
        "limit": 1,
        "fusion": {"affinity": False},
        "learning_rate": 0.01,
        "set": "start_from=null",
    }
    run = smoke("bundles", **settings)
    checkpoint, (sample,) = Path(run["results"][0]["checkpoint"]), samples(run)
    system = planned("bundles", **settings).system
    system.restore(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(locate(model).folder)
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(locate(model).folder), checkpoint).eval()

    def embedded(piece):
        if slot := re.fullmatch(r"<(fused|separator) (\d+)>", piece):
            return system.fusion.embed(-1 - torch.tensor(system.fusion.tokens(Slot(slot[1], int(slot[2])))))
        return plain.get_input_embeddings()(torch.tensor(tokenizer.encode(piece, add_special_tokens=False), dtype=int))

    lead = "" if tokenizer.chat_template else " "
    yes, no = (tokenizer.encode(lead + word, add_special_tokens=False) for word in ("Yes", "No"))
    same = int(yes[0] == no[0])
    shown = {
        id_: f"- {title}<separator 0><fused {id_}>"
        for id_, title in zip(sample["inputs"]["candidate_ids"], sample["inputs"]["candidates"], strict=True)
    }
    margins = []
    for line in shown.values():
        prompt = sample["prompt"].replace(shown[sample["prediction"]], line) + lead * same
        rows = torch.cat([embedded(piece) for piece in re.split(r"(<\w+ \d+>)", prompt)])
        logits = plain(inputs_embeds=rows[None]).logits[0, -1]
        margins.append(logits[yes[same]] - logits[no[same]])
    assert list(sample["scores"].values()) == pytest.approx(torch.stack(margins).log_softmax(0).tolist(), abs=1e-4)


def test_per_candidate_ignores_order_and_packing_and_grows_linearly(planned):
    run = planned("bundles", method="per-candidate", candidates=200, limit=1, set="start_from=null")
    system, task = run.system, run.data.tasks["bundles"]
    system.set_stage(1)
    system.start_learning()
    system.fusion.affinity.weights.data.normal_(std=0.01)
    (example,) = task.test.take([0])

    def answer(places):
        fields = example.fields | {key: example.fields[key][places] for key in ("candidates", "candidate_ids")}
        return system.answer(task, [type(example)(**vars(example) | {"fields": fields})])[0]

    whole, turned, half = answer(slice(None)), answer(slice(None, None, -1)), answer(slice(100))
    assert turned.scores == pytest.approx(whole.scores, abs=1e-4)
    gaps = torch.tensor([score - whole.scores[id_] for id_, score in half.scores.items()])
    assert gaps.std() < 1e-4
    assert whole.prompt_tokens < 2.1 * half.prompt_tokens


@pytest.mark.parametrize(
    "settings",
    [
        {"fusion": {"tokens": "prompt"}},
        {"stages": ["joint"], "fusion": {"separator": "text", "modalities": ["bi"]}},
        {"stages": ["fusion"], "gradient_checkpointing": True},
        {"method": "per-candidate", "load_in_8bit": True},
        {"method": "per-candidate", "task": "rerank"},
        {"method": "per-candidate", "split": "cold", "fusion": {"modalities": ["text", "bi"]}},
        {"method": "clhe", "split": "random", "split_seed": 3},
        {"method": "hypergraph"},
    ],
)
def test_a_checkpoint_reloads_to_the_same_scores(smoke, settings):
    first = smoke(**{"task": "bundles", "limit": 3, "learning_rate": 0.01, **settings})
    again = benchmarks.run(adapter=first["results"][0]["checkpoint"], limit=3, dtype="float32", device="cpu")
    assert samples(again) == samples(first)


def test_the_ways_of_showing_an_item(smoke):
    def line(**fusion):
        run = smoke("bundles", limit=1, train_size=2, validation_size=0, fusion=fusion)
        inputs = samples(run)[0]["inputs"]
        text = samples(run)[0]["prompt"].split("\nA. ")[1].split("\n")[0]
        return text.replace(inputs["candidates"][0], "T").replace(f" {inputs['candidate_ids'][0]}>", ">")

    assert line() == "T<separator 0><fused>"
    assert line(separator="none") == "T<fused>"
    assert line(separator="text") == "T content token: <fused>"
    assert line(tokens="prompt", modalities=["text", "media", "ui"]) == "T media token: <media> user-level token: <ui>"
    assert line(modalities=["media"], separator="none") == "<fused>"
    assert (
        len([card for card in Path().glob("checkpoints/*/card.json") if not json.loads(card.read_text())["parents"]])
        == 1
    )


def test_explain_asks_with_the_feature_tokens_in_view(smoke, cli):
    run = smoke("bundles", method="per-candidate", limit=2)
    sample = samples(run)[1]
    told = benchmarks.explain(run, sample["id"])
    assert told["prompt"].startswith(sample["prompt"] + "Yes")
    assert f"<fused {sample['prediction']}>" in told["prompt"]
    assert told["explanation"].removeprefix(OPENING).strip()
    assert benchmarks.explain(run, sample["id"], "Is it red?")["explanation"] != told["explanation"]
    status, _, error = cli("explain", run.folder, "--id", "nothing")
    assert (status, "no question with the id" in error) == (2, True)


def test_the_set_loss_by_hand():
    logits = torch.tensor([[1.0, 2, 3], [0, 0, 0]])
    targets = Sets(torch.tensor([[0, 2], [1, 0]]), torch.tensor([[True, True], [True, False]]))
    expected = ((logits[0].logsumexp(0) - 2) + torch.tensor(3.0).log()) / 2
    torch.testing.assert_close(set_loss(logits, targets), expected)


@pytest.mark.parametrize("method", ["clhe", "multivae", "bilstm", "hypergraph"])
def test_a_conventional_model_learns_from_every_bundle_and_is_chosen_on_validation(smoke, method):
    search = {"learning_rate": [1e-9, 1e-2], "weight_decay": [1e-6]}
    run = smoke(
        "bundles", method=method, epochs=12, batch_size=64, limit="all", validation_size=50, search=search, floors=[]
    )
    assert score(run) > 0.25
    assert run["rows"]["bundles"]["train"]["used"] == 224
    assert run["card"]["training"]["learning_rate"] == 1e-2
    curve = [row["validation/bundles/hit_rate"] for row in run["card"]["history"] if "validation/loss" in row]
    assert run["card"]["validation_score"] == max(curve)


def test_the_best_epoch_is_the_one_that_is_saved(smoke):
    settings = {
        "method": "multivae",
        "search": {"learning_rate": []},
        "learning_rate": 0.3,
        "validation_size": 50,
        "floors": [],
    }
    long = smoke("bundles", epochs=30, patience=2, **settings)
    curve = [
        (row["validation/bundles/hit_rate"], -row["validation/loss"])
        for row in long["card"]["history"]
        if "validation/loss" in row
    ]
    assert curve.index(max(curve)) == len(curve) - 3 < 27
    opened = reopened(long)
    task = opened.tasks["bundles"]
    answers = opened.answer(task, list(task.validation))
    assert sum(own.prediction == own.example.target for own in answers) / len(answers) == pytest.approx(max(curve)[0])


def test_hypergraph_is_the_dense_operator_without_the_batchs_own_edges(planned):
    system = planned("bundles", method="hypergraph").system
    system.start_learning()
    edges = torch.tensor(system.task.catalogue.baskets.toarray())[5:]
    scale = edges.sum(0).clamp(min=1).rsqrt()
    operator = scale[:, None] * (edges.T / edges.sum(1)) @ edges * scale
    own = system.network["slots"](slice(None)).mean(-2)
    every = own / 2 + operator @ own / 3
    given = Sets(torch.tensor([[3, 7]]), torch.tensor([[True, True]]))
    torch.testing.assert_close(system.eval().logits(given, list(range(5)))[0], every @ every[[3, 7]].mean(0))


def test_training_on_every_question_still_leaves_bundles_for_the_graph(smoke):
    run = smoke(
        "bundles", train_size="all", batch_size=64, candidates=2, limit=1, fusion={"modalities": ["text", "bi"]}
    )
    assert run["card"]["features"] == ["bi"]
    assert run["rows"]["bundles"]["counts"]["items masked for lack of a bundle-item vector"] < 144


def test_the_affinity_by_hand(planned):
    system = planned("bundles", method="per-candidate", fusion={"modalities": ["text", "ui"]}).system
    system.set_stage(1)
    system.start_learning()
    system.fusion.affinity.weights.data = weights = torch.arange(1.0, 5)
    table = system.fusion.vectors["ui"]
    *given, offered = table.any(1).nonzero()[:3, 0].tolist()
    cosines = torch.cosine_similarity(table[given], table[offered])
    size = (table[offered].norm() / table[table.any(1)].norm(dim=1).mean()).log1p()
    expected = 30 * weights @ torch.tensor([cosines.mean(), cosines.max(), size, 1])
    torch.testing.assert_close(system.fusion.closeness(given, [offered])[0], expected)


@pytest.mark.parametrize("method", ["bundle-llm", "per-candidate"])
def test_a_curriculum_grows_the_first_stages_questions_and_no_others(method, monkeypatch):
    module, data = benchmarks.load(
        task="bundles", profile="smoke", method=method, curriculum=0.5, train_size=64, candidates=8
    )
    paced = module.paced
    counts = {True: [], False: []}

    def watched(examples):
        shown = paced(examples)
        for before, after in zip(examples, shown, strict=True):
            titles = dict(zip(after.fields["candidate_ids"], after.fields["candidates"], strict=True))
            assert after.target in titles
            assert titles.items() <= set(zip(before.fields["candidate_ids"], before.fields["candidates"], strict=True))
        counts[module.training].append(len(titles))
        return shown

    monkeypatch.setattr(module, "paced", watched)
    for stage in (0, 1):
        module.set_stage(stage)
        Trainer(max_epochs=1, barebones=True, accelerator="cpu").fit(module, data)
    assert counts[True] == [2, 3, 4, 6, *[8] * 12]
    assert set(counts[False]) == {8}
