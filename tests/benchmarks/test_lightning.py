"""The modules in a Lightning user's own Trainer, and a run with their callbacks and loggers."""

import gc
import json
import math
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import benchmarks

SETTINGS = {"profile": "smoke", "device": "cpu", "train_size": 24, "limit": 4, "epochs": 2}
METHODS = [
    {"task": "esci", "lora": {"dropout": 0.1}},
    {"task": "queryner", "method": "bert"},
    {"task": "bundles", "method": "bilstm", "learning_rate": 0.01, "batch_size": 100, "set": "patience=null"},
]


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    return Trainer(**{"max_epochs": 2, **quiet, **options})


def losses(history):
    return [row["train/loss"] for row in history if "train/loss" in row]


@pytest.mark.parametrize("settings", METHODS)
def test_every_loop_works_and_gives_what_the_runner_gives(settings):
    run = benchmarks.run(**SETTINGS, **settings)
    task = settings["task"]
    module, data = benchmarks.load(**SETTINGS, **settings)
    trainer().fit(module, data)
    assert losses(module.history) == pytest.approx(losses(run["card"]["history"]), abs=1e-5)

    headline, estimate = next(iter(run["results"][0]["metrics"].items()))
    assert f"validation/{task}/{headline}" in trainer().validate(module, data, verbose=False)[0]
    assert trainer().test(module, data, verbose=False)[0][f"test/{task}/{headline}"] == pytest.approx(estimate["value"])
    predictions = [sample["prediction"] for chunk in trainer().predict(module, data) for sample in chunk]
    assert predictions == [sample["prediction"] for sample in run.samples() if sample["system"] == module.name]

    trainer().fit(module, data)
    assert sum(losses(module.history)) < sum(losses(run["card"]["history"]))
    module.save(Path())
    assert list(Path().glob("*.safetensors"))


def test_the_rate_follows_the_trainers_steps_and_each_epoch_has_its_order():
    orders = {}

    class Orders(Callback):
        def on_train_batch_start(self, trainer, module, step, index):
            orders.setdefault(trainer.current_epoch, []).extend(example.id for example in step.examples)

    module, data = benchmarks.load(task="esci", warmup=0, learning_rate=0.01, **SETTINGS)
    callbacks = [LearningRateMonitor("step"), EarlyStopping("validation/loss", patience=9), Orders()]
    trainer(max_epochs=3, callbacks=callbacks, logger=CSVLogger(".", version=0), log_every_n_steps=1).fit(module, data)
    rates = pd.read_csv("lightning_logs/version_0/metrics.csv")["lr-AdamW"].dropna()
    assert list(rates) == pytest.approx([0.01 * (1 + math.cos(math.pi * step / 9)) / 2 for step in range(9)])
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1])


def test_ckpt_path_resumes_within_an_epoch_and_after_one():
    module, data = benchmarks.load(**SETTINGS, **METHODS[0])
    keeper = ModelCheckpoint("kept", "{step}", every_n_train_steps=1, save_top_k=-1)
    at_the_end = ModelCheckpoint("kept", "{epoch}", save_top_k=-1)
    trainer(callbacks=[keeper, at_the_end], enable_checkpointing=True).fit(module, data)
    assert all(name.startswith("adapter.") for name in torch.load("kept/step=1.ckpt")["state_dict"])
    for name in ("step=1", "step=3", "step=4", "epoch=0"):
        resumed, data = benchmarks.load(**SETTINGS, **METHODS[0])
        trainer().fit(resumed, data, ckpt_path=f"kept/{name}.ckpt")
        assert losses(resumed.history) == pytest.approx(losses(module.history), abs=1e-6), name
        torch.testing.assert_close(resumed.trainable(), module.trainable())


def test_a_run_takes_callbacks_and_a_logger():
    seen = []

    class Watch(Callback):
        def on_train_batch_end(self, *_):
            seen.append("train")

        def on_predict_batch_end(self, *_):
            seen.append("predict")

    run = benchmarks.run(task="esci", callbacks=[Watch()], logger=CSVLogger(".", version=0), **SETTINGS)
    logged = pd.read_csv("lightning_logs/version_0/metrics.csv")
    assert seen == ["train"] * 6 + ["predict"]
    assert list(logged["train/loss"].dropna()) == pytest.approx(losses(run["card"]["history"]))
    assert list(logged["esci/micro_f1"].dropna()) == [run["results"][0]["metrics"]["micro_f1"]["value"]]


def test_a_callback_that_stops_the_training_leaves_no_checkpoint():
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    with pytest.raises(benchmarks.UserError, match="patience"):
        benchmarks.run(task="esci", callbacks=Stop(), **SETTINGS)
    assert not list(Path("checkpoints").glob("*/"))


@pytest.mark.parametrize("settings", METHODS)
@pytest.mark.parametrize("call", ["run", "load"])
def test_a_call_leaves_the_callers_state_alone(call, settings):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        collector = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > frozen
        return generators, collector, list(warnings.filters), list(sys.path), torch.get_num_threads()

    frozen = gc.get_freeze_count()
    before = state()
    getattr(benchmarks, call)(**SETTINGS, **settings)
    assert state() == before


def test_a_resumed_run_continues_its_wandb_run():
    class Interrupt(Callback):
        def on_train_batch_start(self, trainer, module, step, index):
            if step.number == 4:
                raise KeyboardInterrupt

    def logged():
        command = [Path(sys.executable).with_name("wandb"), "leet", "summary", "--keys", "*"]
        folders = sorted(Path("run/wandb").glob("offline-run-*"))
        runs = {folder: json.loads(subprocess.check_output([*command, folder])) for folder in folders}
        return [(folder.name.rpartition("-")[2], run) for folder, run in runs.items() if run["name"] == "lora"]

    with pytest.raises(KeyboardInterrupt):
        benchmarks.run(task="esci", wandb="shop", out="run", callbacks=Interrupt(), **SETTINGS)
    ((first_id, first),) = logged()
    assert first["history_keys"]["train/loss"]["count"] == 4
    benchmarks.run(task="esci", wandb="shop", out="run", **SETTINGS)
    assert {run_id for run_id, _ in logged()} == {first_id}
    assert "esci/micro_f1" in logged()[-1][1]["summary"]


def test_a_run_is_trained_although_wandb_fails(smoke, capsys):
    assert smoke(wandb="no/such#name")["card"]["history"]
    assert "the run goes on without it" in capsys.readouterr().err


def test_debugging_shows_tracebacks_and_warnings(cli, monkeypatch):
    class Warn(Callback):
        def on_predict_start(self, *_):
            warnings.warn("the driver is old", stacklevel=1)

    def shown(seed):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            benchmarks.run(task="esci", method="zero-shot", seed=seed, callbacks=Warn(), **SETTINGS)
        warned = any("the driver is old" in str(warning.message) for warning in caught)
        return warned, "Traceback" in cli("run", "benchmark", "--task", "none")[2]

    assert shown(0) == (False, False)
    monkeypatch.setenv("AISLEBENCH_DEBUG", "1")
    assert shown(1) == (True, True)


@pytest.mark.parametrize("package", ["datamodules", "lit_modules"])
def test_a_folder_that_hides_one_of_ours_is_named_in_one_line(package):
    Path(package).mkdir()
    Path(package, "__init__.py").touch()
    variables = {**os.environ, "PYTHONPATH": str(Path(benchmarks.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", "import benchmarks"], env=variables, capture_output=True, text=True)
    assert done.stderr == f"Error: {Path(package).resolve()} hides aislebench's own {package}. Rename it.\n"
