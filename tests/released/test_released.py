"""What users stored with a release opens with the same answers. `make.py` wrote format1 with commit 9e97a29."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForTokenClassification, AutoTokenizer

import benchmarks
from benchmarks.runs.folder import Results, default_folder

STORED = Path(__file__).parent / "format1"
ANSWERS = json.loads((STORED / "answers.json").read_text())


@pytest.fixture(autouse=True)
def shop_folder(working_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    for name in ("config.yaml", "results.json"):
        for path in Path().rglob(name):
            path.write_text(path.read_text().replace("/shop/", f"{Path.cwd()}/"))


def stored(name):
    return Results(ANSWERS[name]["folder"])


def assert_same_samples(ours, theirs):
    for new, old in zip(ours.samples(), theirs.samples(), strict=True):
        assert (new.pop("scores") or {}) == pytest.approx(old.pop("scores") or {}, abs=1e-3)
        assert new == old


def test_the_fixtures_name_no_machine():
    texts = [path.read_bytes() for path in STORED.rglob("*") if path.suffix in (".json", ".jsonl", ".yaml")]
    assert {root for text in texts for root in re.findall(rb"""[ "'](/\w+)/""", text)} == {b"/shop"}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_run_is_found_again_compared_scored_and_reused(name):
    run = stored(name)
    assert default_folder(run.settings).name == run.folder.name
    (entries,) = benchmarks.compare([run.folder]).entries.values()
    compared = sorted(entry.headline["value"] for entry in entries)
    headlines = [next(iter(result["metrics"].values())) for result in run["results"]]
    assert compared == pytest.approx(sorted(headline["value"] for headline in headlines))
    scored = [next(iter(result["metrics"].values())) for result in benchmarks.score(run.folder)["results"]]
    assert scored == [pytest.approx(headline) for headline in headlines]

    written = (run.folder / "results.json").stat().st_mtime_ns
    assert benchmarks.run(config=run.folder / "config.yaml", out=run.folder) == run
    assert (run.folder / "results.json").stat().st_mtime_ns == written


@pytest.mark.parametrize("name", ANSWERS)
def test_its_config_repeats_it_from_the_stored_checkpoint(name):
    run = stored(name)
    checkpoints = sorted(Path("checkpoints").iterdir())
    assert_same_samples(benchmarks.run(config=run.folder / "config.yaml", out="again"), run)
    assert sorted(Path("checkpoints").iterdir()) == checkpoints


@pytest.mark.parametrize("name", ["lora", "bundle-llm"])
def test_its_config_trains_the_same_weights_again(name):
    run = stored(name)
    shutil.rmtree("checkpoints")
    assert_same_samples(benchmarks.run(config=run.folder / "config.yaml", out="again"), run)


@pytest.mark.parametrize("name", [name for name in ANSWERS if "input" in ANSWERS[name]])
def test_predict_gives_the_stored_answers(name):
    lines = benchmarks.predict(stored(name), ANSWERS[name]["input"], "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == ANSWERS[name]["predictions"]


@pytest.mark.parametrize("name", ["lora", "bert", "t5", "per-candidate", "clhe"])
def test_a_checkpoint_is_scored_on_the_rows_that_it_was_tested_on(name):
    run = stored(name)
    ((task_name, task),) = run.settings.tasks.items()
    asked = task.model_dump(include={"data", "limit", "candidates", "negatives", "floors"})
    asked |= {"adapter": run["results"][0]["checkpoint"], "model": run.settings.model}
    again = benchmarks.run(task=task_name, profile="smoke", **asked)
    assert_same_samples(again, run)


@pytest.mark.parametrize(
    ("name", "kind"), [("lora", AutoModelForCausalLM), ("merge", AutoModelForCausalLM), ("t5", AutoModelForSeq2SeqLM)]
)
def test_an_export_writes_the_stored_output(name, kind):
    folder = benchmarks.export(stored(name), "model")
    sample = next(stored(name).samples())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(sample["prompt"], add_special_tokens=name == "t5", return_tensors="pt")["input_ids"]
    written = kind.from_pretrained(folder).generate(ids, max_new_tokens=sample["output_tokens"])[0]
    assert tokenizer.decode(written[-sample["output_tokens"] :], skip_special_tokens=name == "t5") == sample["output"]


def test_an_exported_encoder_has_the_stored_weights():
    exported, trained = (
        AutoModelForTokenClassification.from_pretrained(folder).state_dict()
        for folder in (benchmarks.export(stored("bert"), "model"), stored("bert")["results"][0]["checkpoint"])
    )
    torch.testing.assert_close(exported, trained)


def test_a_study_is_compared_and_its_adapters_merge_as_before():
    comparison = benchmarks.compare(["study"], html="study/report.html")
    labels = [entry.label for entry in comparison.headlines("esci")]
    assert labels[:3] == ["specialist", "mean of esci+amasum", "mixed lora"]
    for cell in json.loads(Path("study/study.json").read_text())["cells"]:
        run = Results(Path("study", cell["run"]))
        assert_same_samples(benchmarks.run(config=run.folder / "config.yaml", out=Path("again", cell["run"])), run)
    adapters = [next(Path("checkpoints").glob(f"{task}-lora-*")) for task in ("amasum", "amasum+esci")]
    assert benchmarks.merge(adapters, method="ties", out="merged") == Path("merged").resolve()
