import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.config import Request, resolve

SMOKE = ("run", "benchmark", "--task", "esci", "--profile", "smoke")


def test_the_paper_profile_holds_the_papers_settings():
    settings = resolve(Request.of(task="esci,descriptions,amasum", profile="paper"))
    expected = {
        "model": "meta-llama/Llama-2-7b-hf",
        "load_in_8bit": True,
        "dtype": "bfloat16",
        "max_length": 1500,
        "learning_rate": 3e-5,
        "schedule": "cosine",
        "optimizer": "paged_adamw_8bit",
        "epochs": 3,
    }
    assert settings.model_dump(include=set(expected)) == expected
    assert (settings.lora.alpha, settings.lora.dropout) == (16, 0.05)
    sizes = [(task.data, task.train_size, task.limit) for task in settings.tasks.values()]
    assert sizes == [("official", 5000, 1000), ("official", 5000, 10000), ("official", 5000, "all")]


def test_later_layers_win_maps_merge_and_lists_replace():
    Path("my.yaml").write_text(
        "epochs: 5\nlimit: 7\nlearning_rate: 2e-4\nlora: {alpha: 4}\ntasks:\n  esci: {limit: 9, floors: [random]}\n"
    )
    settings = resolve(Request.of(task="esci,amasum", profile="paper", config="my.yaml", epochs=6, set=["lora.rank=2"]))
    assert (settings.epochs, settings.learning_rate) == (6, 2e-4)
    assert (settings.lora.rank, settings.lora.alpha, settings.lora.dropout) == (2, 4, 0.05)
    assert [task.limit for task in settings.tasks.values()] == [9, 7]
    assert settings.tasks["esci"].floors == ["random"]


def test_a_mix_does_not_take_one_tasks_recipe():
    assert [resolve(Request.of(task=task)).lora.alpha for task in ("queryner", "queryner,esci")] == [32, 16]


def test_data_can_be_given_by_task():
    settings = resolve(Request.of(task="esci,amasum", data=["official", "amasum=a=b"]))
    assert [task.data for task in settings.tasks.values()] == ["official", str(Path("a=b").resolve())]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "epocs=2"], "Did you mean 'epochs'?"),
        (["--set", "lora.rnak=2"], "Did you mean 'lora.rank'?"),
        (["--set", "prompt.instructon=x"], "Did you mean 'prompt.instruction'?"),
        (["--set", "tasks.escii.limit=2"], "Did you mean 'esci'?"),
        (["--set", "tasks.amasum.limt=2"], "Did you mean 'limit'?"),
        (["--set", "prompt.input=['{titel}']"], "Did you mean 'title'?"),
        (["--set", "prompt.input=['{title']"], "'prompt.input' is wrong"),
        (["--set", "metrics=[rouge1]"], "does not score"),
        (["--set", "epochs"], "key=value"),
        (["--set", "shots=2"], "takes no shots"),
        (["--set", "lora.targets=[nothing]"], "lora.targets"),
        (["--set", "max_length=20"], "Raise max_length"),
        (["--task", "ecsi"], "Did you mean 'esci'?"),
        (["--method", "zeroshot"], "Did you mean 'zero-shot'?"),
        (["--method", "t5"], "esci needs label"),
        (["--profile", "papers"], "Did you mean 'paper'?"),
        (["--limit", "0"], "'limit' is wrong: input should be greater than 0"),
        (["--data", "nowhere"], "There is no folder"),
        (["--data", "ecsi=demo"], "Did you mean 'esci'?"),
        (["--config", "none.yaml"], "Cannot read none.yaml"),
        (["--model", "./nowhere"], "no model folder"),
        (["--model", "."], "no config.json"),
        (["--model", "some/model"], "unreachable"),
        (["--model", "random:bert"], "not a whole causal language model"),
        (["--adapter", "."], "not a finished checkpoint"),
        (["--api", "http://127.0.0.1:1/v1"], "only methods that train nothing"),
        (["--method", "zero-shot", "--api", "http://me:secret@127.0.0.1/v1"], "no password"),
        (["--task", "esci,amasum", "--set", "tasks.esci.epochs=3"], "different values of 'epochs'"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, words, message):
    status, output, error = cli(*SMOKE, *words)
    assert (status, output, error.count("Error: ")) == (2, "", 1)
    assert message in error
    assert "secret" not in error
    assert not [*Path().glob("runs/*"), *Path().glob("checkpoints/[!.]*")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("limit: 2\n\tepochs: 1", "line 2"),
        ("limit: 2\nlimit: 3", "given twice"),
        ("- a", "key: value"),
        ("tasks: [esci]", "use `task`"),
        ("limit: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: &a [*a]", "Simplify"),
    ],
)
def test_a_bad_config_file_is_named(cli, text, message):
    Path("my.yaml").write_text(text)
    status, _, error = cli(*SMOKE, "--config", "my.yaml")
    assert (status, message in error) == (2, True)


def test_help_tasks_and_settings_import_no_torch():
    code = (
        "import sys; from benchmarks.cli import main, parser; parser().format_help();"
        "light = 'pydantic' not in sys.modules;"
        "main(['tasks']); main(['run', 'study', 'all', '--dry-run']); sys.exit(not light or 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0
    assert all(name in done.stdout for name in ("queryner", "few-shot", "paper", "merge-all"))


@pytest.mark.parametrize("profile", ["paper", "full"])
def test_a_large_profile_never_falls_back_to_the_cpu_and_every_run_names_its_device(cli, monkeypatch, profile):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("benchmarks.choice.estimate.MAX_SECONDS", 0)
    words = ("run", "benchmark", "--task", "esci", "--profile", profile, "--data", "demo", "--model", "random:llama")
    status, _, error = cli(*words, "--dry-run")
    assert (status, "needs a GPU" in error, "device=cpu" in error) == (2, True, True)
    assert "Device: cpu" in cli(*words, "--dry-run", "--set", "device=cpu")[1]
    assert "Device: cpu" in cli(*words, "--method", "floors")[1]
