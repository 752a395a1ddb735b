"""Users' own classes, starting with those that the docs show."""

import re
import shlex
from pathlib import Path
from statistics import mean

import pytest

import benchmarks
from benchmarks.config import Request, resolve
from benchmarks.runs.folder import Results
from benchmarks.runs.study_plan import plan

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
TRAINER, CLASSES, CONFIG, COMMAND = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
LEARNER = """
import pandas as pd
import torch
from safetensors.torch import load_file, save_file

from datamodules.sources.base import Source
from lit_modules.learner import Learner
from lit_modules.system import Answer


class Numbers(Source):
    def download(self):
        raise NotImplementedError

    def index(self):
        ids = [str(number) for number in range(100)]
        splits = ["test" if number % 5 == 0 else "train" for number in range(100)]
        return pd.DataFrame({"id": ids, "group": ids, "item": ids, "split": splits})

    def read(self, rows):
        for id_ in rows["id"]:
            yield id_, {"number": id_}, "high" if int(id_) > 52 else "low"


class Threshold(Learner):
    needs_model = False

    class Settings(Learner.Settings):
        scale: float = 10

    def start_learning(self):
        self.line = torch.nn.Linear(1, 2)

    def logits(self, examples):
        numbers = torch.tensor([[int(example.fields["number"])] for example in examples])
        return self.line((numbers - 52) / self.settings.scale)

    def losses(self, examples):
        targets = torch.tensor([example.target == "high" for example in examples]).long()
        yield torch.nn.functional.cross_entropy(self.logits(examples), targets)

    def answer(self, task, examples):
        picks = self.logits(examples).argmax(1)
        return [Answer(example, ["low", "high"][pick]) for example, pick in zip(examples, picks)]

    def save(self, folder):
        save_file(self.state_dict(), folder / "line.safetensors")

    def restore(self, folder):
        self.start_learning()
        self.load_state_dict(load_file(folder / "line.safetensors"))
"""


@pytest.fixture
def documented():
    Path("shop.py").write_text(CLASSES)
    Path("shop.yaml").write_text(CONFIG)


def test_the_documented_trainer():
    names = {}
    exec(TRAINER, names)
    assert len(names["samples"]) == 32


def test_the_documented_method_metric_and_floor(documented, cli):
    status, output, _ = cli(*shlex.split(COMMAND)[1:], "--limit", 200, "--out", "run")
    assert (status, "Always (floor)" in output) == (0, True)
    run = Results("run")
    for result in run["results"]:
        samples = [sample for sample in run.samples() if sample["system"] == result["system"]]
        wrong = [sample["prediction"] for sample in samples if sample["prediction"] != sample["target"]]
        cost = (10 * wrong.count("Exact") + len(wrong) - wrong.count("Exact")) / len(samples)
        assert result["metrics"]["cost"]["value"] == pytest.approx(cost)
    assert {sample["prediction"] for sample in run.samples() if sample["system"] == "Always"} == {"Irrelevant"}

    def exact(results):
        return mean(sample["prediction"] == "Exact" for sample in results.samples() if sample["system"] == "overlap")

    strict = benchmarks.run(config="shop.yaml", task="esci", method="overlap", limit=200)
    assert exact(strict) < exact(run)
    assert benchmarks.compare([run, strict]).pairs


def test_a_wrong_setting_of_a_users_class_is_refused(documented):
    with pytest.raises(benchmarks.UserError, match="Did you mean 'least_share'"):
        benchmarks.run(config="shop.yaml", task="esci", method="overlap", set="least_shar=1")
    with pytest.raises(benchmarks.UserError, match=r"options\.Cost\.false_exact"):
        benchmarks.run(config="shop.yaml", task="esci", method="overlap", set="options.Cost.false_exact=much")


def test_a_users_learner_is_trained_on_a_users_source():
    Path("numbers_task.py").write_text(LEARNER)
    task = {
        "source": "numbers_task:Numbers",
        "data": ".",
        "format": {"kind": "label", "labels": ["low", "high"]},
        "prompt": {"instruction": "Judge.", "input": ["{number}"]},
        "floors": [],
    }
    settings = {
        "task": "numbers",
        "tasks": {"numbers": task},
        "methods": {"threshold": {"module": "numbers_task:Threshold", "learning_rate": 0.3, "epochs": 10}},
    }
    run = benchmarks.run(method="threshold", **settings)
    (result,) = run["results"]
    assert (result["n"], result["metrics"]["micro_f1"]["value"]) == (20, 1)
    assert list(benchmarks.run(adapter=run.checkpoint, **settings).samples()) == list(run.samples())
    assert benchmarks.run(method="threshold", scale=5, **settings).checkpoint != run.checkpoint


def test_a_subclass_inherits_its_parents_abilities(smoke):
    Path("child.py").write_text("from lit_modules.llm.module import LanguageModel\nclass Child(LanguageModel): pass")
    methods = {"child": {"module": "child:Child"}, "asked": {"module": "child:Child", "learns": False}}
    assert resolve(Request.of(task="esci", method="child", methods=methods, strategy="fsdp")).trains
    assert resolve(Request.of(task="esci", method="asked", methods=methods, api="http://127.0.0.1:1/v1")).served
    adapters = [smoke(method="child", methods=methods, seed=seed, limit=1).checkpoint for seed in (0, 1)]
    assert (benchmarks.merge(adapters) / "adapter_model.safetensors").exists()


def test_a_users_group_of_studies_runs(capsys):
    studies = {name: {"group": "ours", "grids": [{"task": "esci"}]} for name in ("one", "two")}
    benchmarks.study("ours", studies=studies, profile="smoke", dry_run=True)
    assert re.findall(r"(\w+): 1 runs", capsys.readouterr().out) == ["one", "two"]


def test_a_shortlist_of_encoders_keeps_its_models():
    cells = plan("shortlist", Request.of(task="esci", method="bert", model="a/one,b/two"), None)
    assert [cell.settings.model for cell in cells] == ["a/one", "b/two"]
