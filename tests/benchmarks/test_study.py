import json
from pathlib import Path

import pytest

import benchmarks
from benchmarks.config import Request
from benchmarks.runs.study_plan import plan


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
    assert "Epoch" not in progress.split("[1/11]")[1].split("[5/11]")[0]  # merge-pairs trained these specialists.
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
    assert [cell.settings.method for cell in cells if cell.settings.api and cell.settings.model == "big"] == [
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
