"""Comparisons, the HTML page and W&B, all from finished runs."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import benchmarks
from datamodules.sources.shopping_queries import PRODUCTS

HOSTILE = '</script><img src=x onerror="window.attacked=1"><b>bold'
ODD_LABEL = "=1+1|<i>x_&%"


@pytest.fixture
def study(shop):
    """A small study with sizes, a merge, HTML in product titles and signs in a system's name."""
    products = pd.read_parquet(shop / PRODUCTS.name)
    products.assign(product_title=HOSTILE + products.product_title).to_parquet(shop / PRODUCTS.name)
    grids = [{"task": "esci", "train_size": [8, 24]}, {"task": "esci,amasum", "merge": "mean"}]
    benchmarks.study("s", studies={"s": {"grids": grids}}, profile="smoke", data=shop, validation_size=2, out="study")
    index = json.loads(Path("study/study.json").read_text())
    index["cells"][2]["label"] = ODD_LABEL
    Path("study/study.json").write_text(json.dumps(index))
    return Path("study")


def with_answers(run, folder, free, constrained):
    """A copy of a run in which these shares of the answers are right. Wrong free answers are invalid."""
    shutil.copytree(run.folder, folder)
    lines = []
    for number, sample in enumerate(run.samples()):
        if share := {"free": free, "constrained": constrained}.get(sample["decoding"]):
            wrong = None if sample["decoding"] == "free" else "Exact" if sample["target"] != "Exact" else "Irrelevant"
            sample["prediction"] = sample["target"] if number % 10 < share * 10 else wrong
            sample["valid"] = sample["prediction"] is not None
        lines.append(json.dumps(sample) + "\n")
    Path(folder, "samples.jsonl").write_text("".join(lines))
    return folder


def test_verdicts_and_the_split_into_format_and_substance(smoke):
    run = smoke(method="zero-shot", limit=200)
    folders = [with_answers(run, *shares) for shares in [("a", 0.9, 0.9), ("b", 0.3, 0.8), ("c", 0.9, 0.9)]]
    pairs = {(pair.system[-2], pair.against[-2]): pair for pair in benchmarks.compare(folders).pairs}
    loss = pairs["b", "a"]
    assert (loss.difference["value"], loss.format, loss.substance, loss.kept) == pytest.approx(
        (-0.6, -0.5, -0.1, 1 / 3)
    )
    assert [pairs[key].verdict for key in [("b", "a"), ("c", "a"), ("c", "b")]] == ["worse", "cannot tell", "better"]
    assert loss.p_holm == pytest.approx(6 * loss.p_value)


def test_runs_on_other_examples_are_not_paired(smoke, cli, shop):
    smoke(method="floors", out="a")
    smoke(method="floors", out="fewer", limit=8)
    smoke(method="floors", out="others", split_seed=1)
    pd.read_parquet(shop / PRODUCTS.name).assign(product_title="x").to_parquet(shop / PRODUCTS.name)
    smoke(method="floors", out="edited", data=shop)
    for other in ("fewer", "others", "edited"):
        status, output, error = cli("compare", "a", other)
        assert (status, output, "different examples" in error) == (2, "", True)
    assert "not a finished run" in cli("compare", "a", "nothing")[2]


def test_runs_are_named_by_what_differs_and_priced(smoke, cli):
    runs = [smoke(train_size=8), smoke(train_size=16), smoke(method="zero-shot")]
    output = cli("compare", *(run.folder for run in runs), "--format", "csv", "--set", "prices.device_hour=3600")[1]
    rows = [row for row in csv.DictReader(io.StringIO(output)) if row["decoding"] == "free"]
    assert [row["system"] for row in rows] == ["lora train_size=8", "lora train_size=16", "zero-shot"]
    assert float(rows[0]["price per 1,000"]) == pytest.approx(
        runs[0]["results"][0]["cost"]["predict_seconds"] / 16 * 1000
    )


def test_names_stay_text_in_every_format(study, cli):
    assert ODD_LABEL in cli("compare", study)[1]
    assert r"| =1+1\|\<i\>x\_\&% |" in cli("compare", study, "--format", "markdown")[1]
    assert r"=1+1\textbar{}\textless{}i\textgreater{}x\_\&\% &" in cli("compare", study, "--format", "latex")[1]
    assert f"esci,'{ODD_LABEL}," in cli("compare", study, "--format", "csv")[1]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(study):
    from playwright.sync_api import sync_playwright

    benchmarks.compare([study], html="page.html")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        problems, requests = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("page.html").resolve().as_uri())

        for chart in ("merge_matrix", "leaderboard", "size_curve", "quality_against_cost", "confusion", "loss"):
            page.wait_for_selector(f"[data-chart={chart}] .xtick text")
        assert ODD_LABEL in page.locator("[data-chart=leaderboard] .ytick").all_text_contents()

        examples = page.locator(".examples").first
        examples.locator("select").nth(1).select_option("majority (floor)")
        rows = examples.locator("tbody tr")
        assert rows.count() == 16
        assert HOSTILE in rows.first.inner_text()
        examples.locator("input").fill(rows.first.locator("td").nth(1).inner_text().splitlines()[0].upper())
        assert 0 < rows.count() < 16
        examples.locator("select").nth(0).select_option("majority (floor)")
        assert rows.count() == 0
        assert page.evaluate("window.attacked") is None
        assert (problems, [url for url in requests if not url.startswith(("file:", "data:", "blob:"))]) == ([], [])


def wandb_runs(folder):
    """What the real client wrote, by run name, as `wandb leet summary` reads it back."""
    command = [Path(sys.executable).with_name("wandb"), "leet", "summary", "--keys", "*"]
    runs = [json.loads(subprocess.check_output([*command, run])) for run in Path(folder).glob("wandb/offline-run-*")]
    return {run["name"]: run for run in runs}


def test_wandb_gets_a_run_per_system_now_or_later(smoke):
    result = smoke(wandb="shop", out="now")["results"][1]
    benchmarks.run(config="now/config.yaml", out="later")
    assert not Path("later/wandb").exists()
    benchmarks.publish(["later"], wandb="shop")

    for runs in map(wandb_runs, ("now", "later")):
        assert sorted(runs) == ["comparison", "linear (floor)", "lora", "majority (floor)", "random (floor)"]
        assert {run["project"] for run in runs.values()} == {"shop"}
        lora = runs["lora"]
        assert lora["config"]["lora"]["rank"] == 16
        assert [lora["history_keys"][name]["count"] for name in ("train/loss", "validation/esci/micro_f1")] == [2, 1]
        assert lora["summary"]["esci/constrained/micro_f1"] == result["metrics"]["micro_f1"]["value"]
        assert runs["majority (floor)"]["summary"].keys() < lora["summary"].keys()
        assert runs["comparison"]["summary"]["comparison"]["nrows"] == 6
        assert runs["comparison"]["summary"]["esci/leaderboard"]["_type"] == "plotly-file"


def test_a_studys_wandb_runs_share_its_name_as_their_group():
    studies = {"my-own-study": {"grids": [{"task": "amasum", "method": ["zero-shot", "few-shot"]}]}}
    benchmarks.study("my-own-study", studies=studies, profile="smoke", limit=2, wandb="shop", out="study")
    runs = wandb_runs("study")
    assert sorted(runs) == ["comparison", "constant (floor)", "few-shot", "lead (floor)", "zero-shot"]
    assert all(b"my-own-study" in Path(run["file"]).read_bytes() for run in runs.values())


def test_a_wandb_failure_loses_no_result(smoke, cli):
    words = ("run", "benchmark", "--task", "esci", "--profile", "smoke", "--method", "floors", "--out", "run")
    status, output, error = cli(*words, "--wandb", "no/such#name")
    assert (status, "majority" in output, "lightning publish" in error) == (0, True, True)
    assert Path("run/results.json").exists()
    assert cli("publish", "run", "--wandb", "no/such#name")[0] == 2
