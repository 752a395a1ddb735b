import json
from pathlib import Path

import pytest

import benchmarks
from benchmarks.config import Request
from benchmarks.report.tables import control_rows
from benchmarks.runs.study_plan import plan
from datamodules.demo.controls import COLOURS, colour_of


def test_all_four_studies_pass_and_train_each_adapter_once(cli):
    words = ("run", "study", "all", "--profile", "smoke", "--limit", 2, "--set", "validation_size=0", "--out", "all")
    status, output, progress = cli(*words)
    assert status == 0
    cells = {path.parent.name: json.loads(path.read_text())["cells"] for path in Path("all").glob("*/study.json")}
    assert {name: len(own) for name, own in cells.items()} == {
        "baselines": 16,
        "train-size": 14,
        "merge-pairs": 10,
        "merge-all": 11,
    }
    assert len(list(Path("all").glob("*/report.html"))) == 4
    assert "mean of esci+queryner" in output
    assert "Epoch" not in progress.split("[1/11]")[1].split("[11/11]")[0]  # merge-pairs trained these specialists.
    trained = [
        card for card in map(json.loads, map(Path.read_text, Path().glob("checkpoints/*/card.json"))) if card["history"]
    ]
    assert progress.count("Epoch 1 of 1") == len(trained)


def test_plans_follow_the_profile_and_the_flags():
    def sizes(profile):
        cells = plan("train-size", Request.of(task="esci,queryner", profile=profile), 1)
        return [cell.settings.tasks[cell.settings.task[0]].train_size for cell in cells]

    assert sizes("paper") == [5000, 10000, 50000, 1000, 5000, 7841]
    assert sizes("quick") == [250, 500, 2500, 50, 250, 392]

    cells = plan("baselines", Request.of(task="esci", model="mine"), 1)
    assert [cell.settings.model for cell in cells] == ["mine"] * 3 + ["google-bert/bert-base-uncased"]
    cells = plan("baselines", Request.of(task="esci", model="big", api="http://127.0.0.1:1/v1"), 1)
    assert [cell.settings.method for cell in cells if cell.settings.served and cell.settings.model == "big"] == [
        "zero-shot",
        "few-shot",
    ]
    specialist = plan("merge-pairs", Request.of(), 1)[0]
    assert (specialist.settings.task, specialist.settings.keep_out) == (
        ["esci"],
        ["amasum", "descriptions", "queryner"],
    )


def test_a_users_study_survives_a_failed_cell_resumes_and_repeats_over_seeds(cli):
    Path("my.yaml").write_text(
        "profile: smoke\ntask: esci\nstudies:\n  mine:\n    grids:\n"
        "      - {model: [./later, 'random:llama'], lora.rank: 2}\n"
    )
    words = ("run", "study", "mine", "--config", "my.yaml", "--seeds", 2, "--out", "mine")
    status, output, _ = cli(*words, "--dry-run")
    assert (status, output.count("to run"), Path("mine").exists()) == (0, 4, False)

    status, output, error = cli(*words)
    assert (status, "2 cells failed" in error, "no model folder" in error) == (2, True, True)
    assert "lora model=random:llama lora.rank=2" in output
    assert "seed sd" in output

    from lit_modules.pretrained import locate

    Path("later").symlink_to(locate("random:gpt2").folder)
    status, _, progress = cli(*words)
    assert (status, progress.count("already finished"), progress.count("Epoch")) == (0, 2, 2)
    entries = benchmarks.compare(["mine"]).headlines("esci")
    assert [[run.settings.seed for run in entry.runs] for entry in entries if not entry.floor] == [[0, 1], [0, 1]]


def test_an_unknown_study_or_setting_is_refused_before_anything_runs():
    with pytest.raises(benchmarks.UserError, match="Did you mean 'merge-all'"):
        benchmarks.study("merge_all")
    with pytest.raises(benchmarks.UserError, match="Did you mean 'epochs'"):
        benchmarks.study("mine", studies={"mine": {"grids": [{"task": "esci"}, {"task": "esci", "epocs": [1, 2]}]}})
    assert not list(Path().iterdir())


def test_the_bundle_studies_pass_and_share_their_first_stage(cli):
    small = ("--limit", 2, "--train-size", 4, "--set", "validation_size=2", "--set", "floors=[random]")
    status, output, error = cli("run", "study", "bundle-all", "--profile", "smoke", *small, "--out", "all")
    assert status == 0, error[-2000:]
    cells = {path.parent.name: len(json.loads(path.read_text())["cells"]) for path in Path("all").glob("*/study.json")}
    assert sorted(cells.values()) == [3, 4, 4, 7, 8, 8, 8]
    assert "bundles candidates=20 on demo" in output
    assert "reported" not in output
    cards = [json.loads(path.read_text()) for path in Path().glob("checkpoints/*/card.json")]
    assert sum(card["training"].get("stages") == ["text"] for card in cards) == 8  # Four sizes, warm and cold.
    page = Path("all/bundle-cold/report.html").read_text()
    assert 'data-chart="candidates"' in page
    assert '<img src="data:image/jpeg' in page


def test_the_reranking_studies_pass(cli):
    status, output, _ = cli(
        "run", "study", "rerank-all", "--profile", "smoke", "--limit", 1, "--set", "candidates=2", "--out", "all"
    )
    assert (status, "seed sd" in output) == (0, True)
    assert len(json.loads(Path("all/rerank-ablation/study.json").read_text())["cells"]) == 18


def test_the_papers_studies_on_official_data():
    def cells(name, **flags):
        return [cell.settings for cell in plan(name, Request.of(profile="paper", **flags), None)]

    tuned = {own.task[0]: own for own in cells("bundle-main", method="bundle-llm")}
    assert {task: own.fusion.separator for task, own in tuned.items()} == {
        "pog": "none",
        "pog_dense": "none",
        "spotify": "soft",
        "spotify_sparse": "soft",
    }
    pog = tuned["pog"]
    assert (pog.tasks["pog"].train_size, pog.batch_size, pog.learning_rate, pog.epochs, pog.keep_epoch) == (
        1024,
        16,
        3e-4,
        10,
        "best",
    )
    (clhe,) = cells("bundle-main", method="clhe", task="spotify")
    assert (clhe.epochs, clhe.batch_size, len(clhe.search.learning_rate) * len(clhe.search.weight_decay)) == (
        100,
        256,
        12,
    )
    assert len(main := cells("rerank-main")) == 32
    assert {own.model for own in main} == {"llava-hf/llava-1.5-7b-hf", "llava-hf/llava-1.5-13b-hf"}


def test_reported_figures_stand_only_beside_official_data():
    from benchmarks.report.reported import reported

    assert not list(reported("pog", "demo", None))
    ((title, _, rows),) = reported("pog", "official", None)
    assert "reported" in title
    assert rows[-1] == ["Bundle-LLM", "0.4131", "1.0000"]
    ((_, header, rows),) = reported("amazon_beauty", "official", "rerank-main")
    assert dict(zip(header, rows[3], strict=True))["ndcg@5"] == "0.4536"


def test_the_plan_of_a_mix_shows_the_size_that_each_task_gets():
    sizes = {"esci": {"train_size": 30}, "amasum": {"train_size": "all"}, "queryner": {"train_size": 200}}
    mixed = plan("merge-all", Request.of(task="esci,amasum,queryner", tasks=sizes), None)[-1]
    assert (mixed.label, mixed.described(Path())["train size"]) == ("mixed lora", 30)


def test_the_shortlist_skips_an_encoder_that_the_grid_names():
    study = {"picks": True, "grids": [{"method": ["lora", "bert"]}]}
    cells = plan("mine", Request.of(task="esci", profile="smoke", studies={"mine": study}), None)
    assert sorted((cell.settings.method, cell.settings.model) for cell in cells) == [
        ("bert", "random:bert"),
        ("lora", "random:gpt2"),
        ("lora", "random:llama"),
    ]


def test_the_controls_run_and_only_the_hidden_colour_answers_them(capsys):
    sizes = {"train_size": 8, "limit": 12, "max_new_tokens": 4}
    comparison = benchmarks.study("controls", profile="smoke", **sizes)["controls"]
    rows = [row for task in comparison.entries for row in control_rows(comparison, task)]
    assert [(row["system"], row["ablation"]) for row in rows] == [
        ("per-candidate media token", "per-candidate text only"),
        ("per-candidate ui token", "per-candidate text only"),
        ("per-candidate bi token", "per-candidate text only"),
        ("bundle-llm media token", "bundle-llm text only"),
        ("bundle-llm ui token", "bundle-llm text only"),
        ("bundle-llm bi token", "bundle-llm text only"),
        ("vst untuned", "title-only untuned"),
        ("lora on titles and summaries", "lora on titles"),
    ]
    assert "distance closed" in capsys.readouterr().out
    for sample in (sample for _, run, _ in comparison.runs for sample in run.samples()):
        inputs = sample["inputs"]
        (colour,) = {colour_of(int(item)) for item in inputs["context_ids"]}
        assert [item for item in inputs["candidate_ids"] if colour_of(int(item)) == colour] == [sample["target"]]
        assert not set(" ".join(inputs["context"]).split()) & set(COLOURS)


@pytest.mark.parametrize("modality", ["media", "bi"])
def test_even_a_tiny_model_learns_from_each_token(smoke, modality):
    """Random weights know no words, so it learns from the token alone, in one stage."""
    fusion = {"modalities": [modality], "affinity": False, "separator": "none"}
    settings = {"method": "per-candidate", "set": {"start_from": None}, "stages": ["joint"], "validation_size": 0}
    training = {
        "train_size": 1200,
        "learning_rate": 5e-3,
        "schedule": "constant",
        "features": {"graph": {"epochs": 20}},
    }
    run = smoke("token-control", fusion=fusion, limit=100, **settings, **training)
    model, *floors = (row["metrics"]["hit_rate"]["value"] for row in run["results"])
    assert max(floors) < 0.35
    assert model > 0.625
