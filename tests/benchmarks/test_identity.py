"""A run or a checkpoint is reused exactly when nothing that affects it has changed."""

import csv
import random
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from PIL import Image

import benchmarks
from benchmarks import UserError
from benchmarks.config import Request, resolve
from benchmarks.layers import merged, nested
from benchmarks.runs.checkpoints import planned_cards
from benchmarks.runs.run import Run
from datamodules.section import Section, Use
from datamodules.settings import TaskSettings
from lit_modules.adapters.card import weights_hash

OTHER_VALUES = {
    "model": "random:gpt2",
    "dtype": "bfloat16",
    "device": "auto",
    "strategy": "ddp",
    "patience": 3,
    "keep_out": "amasum",
    "shortlist": ["random:t5"],
    "wandb": "shop",
    "metrics": ["valid_ratio"],
    "floors": ["random"],
    "options": {"Unused": {"x": 1}},
    "field_tokens": 7,
    "text_tokens": 41,
    "history": 2,
    "dataset": "other",
    "locale": "es",
    "endpoints": {"other": {"url": "http://127.0.0.1:1/v1"}},
    "stages": ["joint"],
    "prompt.keep": ["title"],
    "prompt.cue": "So:",
    "lora.targets": ["q_proj"],
    "fusion.modalities": ["text", "bi"],
    "search.learning_rate": [0.1, 0.2],
    "search.weight_decay": [0.1, 0.2],
    "merging.weights": [1, 2],
    "summaries.model": "random:llava",
    "summaries.api": "http://127.0.0.1:1/v1",
}
TESTED_APART = {
    "task",
    "tasks",
    "method",
    "module",
    "learns",
    "profile",
    "format",
    "source",
    "data",
    "adapter",
    "photos",
}
"""These choose another experiment as a whole."""


def fields_of(section, prefix=""):
    """Gives each setting's dotted key, its value, its type and the sections that lead to it."""
    for key, value in section:
        if key in TESTED_APART:
            continue
        if isinstance(value, Section):
            for *field, path in fields_of(value, f"{prefix}{key}."):
                yield *field, [(section, key), *path]
        else:
            yield prefix + key, value, type(section).model_fields[key].annotation, [(section, key)]


def other_value(key, value, kind, draw):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if get_origin(kind) is Literal:
        return draw.choice([choice for choice in get_args(kind) if choice != value])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + draw.randint(1, 3)
    if isinstance(value, float):
        return value * draw.uniform(0.5, 0.9) or 0.25
    if isinstance(value, str):
        return f"{value} again"
    return [*value, "Think."] if isinstance(value, list) else draw.randint(2, 9)


def names(settings):
    """Gives the run's name, the checkpoint's name and what the checkpoint learns from."""
    run = Run(resolve(Request.of(**settings)), check=False)
    if not run.settings.trains:
        return run.folder.path.name, None, None
    card = planned_cards(run.system, run.data, run.base)[-1]
    (task,) = run.data.tasks.values()
    validation = task.validation.fingerprint() if run.system.chooses_on_validation else None
    return run.folder.path.name, card.folder().name, (task.train.fingerprint(), card.base.revision, validation)


@pytest.mark.parametrize(
    ("task", "method"), [("esci", "lora"), ("esci", "bert"), ("esci", "zero-shot"), ("bundles", "bilstm")]
)
def test_each_setting_renames_what_its_field_declares(task, method):
    draw = random.Random(method)
    given = {"task": task, "method": method, "profile": "smoke", "device": "cpu", "floors": [], "limit": 2}
    settings = resolve(Request.of(**given))
    conditions = settings.conditions(settings.tasks.values())
    run, checkpoint, learnt = names(given)
    checked = []
    for key, value, kind, path in [*fields_of(settings), *fields_of(settings.tasks[task])]:
        changed = merged(given, nested({key: other_value(key, value, kind, draw)}))
        with suppress(UserError):  # Some changes conflict with the method or the data.
            new_run, new_checkpoint, now_learnt = names(changed)
            section, top = path[0]
            use = section.use_of(top) if all(part.is_used(name, conditions) for part, name in path) else Use.NOTHING
            if key in ("data_version", "dtype") or (top == "search" and settings.trains):
                use = use if key == "dtype" else Use.NOTHING if key == "data_version" else Use.SAMPLES
            assert (new_run != run) == (not use & Use.NOTHING), key
            if checkpoint and key not in ("metrics", "split_seed"):
                assert (new_checkpoint != checkpoint) == (bool(use & Use.WEIGHTS) or now_learnt != learnt), key
            checked.append(key)
    assert len(checked) > 45


def test_settings_that_declare_no_weights_give_the_same_weights(smoke):
    first = weights_hash(Path(smoke().checkpoint))
    shutil.rmtree("checkpoints")
    settings = resolve(Request.of(task="esci", profile="smoke"))
    harmless = {"limit": 3, "constrained": False, "engine": {"rows": 2}, "metrics": ["macro_f1"], "history": 3}
    assert not any(type(settings).use_of(key) & Use.WEIGHTS for key in harmless.keys() - TaskSettings.model_fields)
    assert weights_hash(Path(smoke(**harmless).checkpoint)) == first


def test_a_flag_that_the_method_does_not_use_is_pointed_out_and_renames_nothing(smoke, capsys):
    first = smoke(method="bert")
    assert "does not use" not in capsys.readouterr().err
    assert smoke(method="bert", set="lora.rank=2").folder == first.folder
    assert "'bert' does not use these settings here: lora." in capsys.readouterr().err


def test_the_test_sample_never_renames_a_checkpoint(smoke):
    small = {"method": "per-candidate-vst", "train_size": 2, "validation_size": 0, "candidates": 2, "floors": []}
    first, second = (smoke("rerank", limit=limit, summaries={"max_new_tokens": 2}, **small) for limit in (1, 2))
    assert first.checkpoint == second.checkpoint


def write_pairs(edited_split=None):
    splits = ["train"] * 30 + ["validation"] * 6 + ["test"] * 6
    with Path("pairs.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["query", "title", "label", "split"])
        for number, split in enumerate(splits):
            label = ["Exact", "Irrelevant"][(number + (split == edited_split)) % 2]
            table.writerow([f"query {number}", f"product {number}", label, split])


@pytest.mark.parametrize("keep_epoch", ["last", "best"])
@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_edited_rows_are_noticed_and_retrain_only_if_they_were_learnt_from(smoke, split, keep_epoch):
    write_pairs()
    first = smoke(data="pairs.csv", keep_epoch=keep_epoch)
    write_pairs(split)
    with pytest.raises(UserError, match="holds a different run"):
        smoke(data="pairs.csv", keep_epoch=keep_epoch)
    retrained = smoke(data="pairs.csv", keep_epoch=keep_epoch, force=True).checkpoint != first.checkpoint
    assert retrained == (split == "train" or (split, keep_epoch) == ("validation", "best"))


def test_an_edit_to_a_users_method_is_noticed():
    code = """from lit_modules.system import Answer, System
class Rules(System):
    needs_model = False
    def answer(self, task, examples):
        return [Answer(example, {}) for example in examples]
"""
    settings = {"task": "esci", "profile": "smoke", "method": "rules", "methods": {"rules": {"module": "rules:Rules"}}}
    Path("rules.py").write_text(code.format("'Exact'"))
    benchmarks.run(**settings)
    Path("rules.py").write_text(code.format("example.target"))
    with pytest.raises(UserError, match=r"code_hash\.Rules was"):
        benchmarks.run(**settings)
    assert benchmarks.run(force=True, **settings)["results"][0]["metrics"]["micro_f1"]["value"] == 1


def test_other_photos_of_the_same_size_are_noticed(smoke):
    def paint(colour):
        for item in range(12):
            Image.new("RGB", (8, 8), colour).save(f"photos/{item}.bmp")

    Path("photos").mkdir()
    draw = random.Random(0)
    lines = [
        f"user{user},2024-01-{day + 1:02},{item},thing {item},photos/{item}.bmp\n"
        for user in range(20)
        for day, item in enumerate(draw.sample(range(12), 6))
    ]
    Path("purchases.csv").write_text("user,time,item,title,image\n" + "".join(lines))
    settings = {"data": "purchases.csv", "method": "mm", "limit": 1, "candidates": 3, "floors": []}
    paint("red")
    smoke("rerank", **settings)
    paint("blue")
    with pytest.raises(UserError, match="holds a different run"):
        smoke("rerank", **settings)
