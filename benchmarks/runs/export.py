"""`lightning export`: a run's system as files that load without this package, with its prompts and a model card."""

import json
from pathlib import Path
from typing import Any

from benchmarks.choice.ensemble import Ensemble
from benchmarks.report.tables import escaped, markdown
from benchmarks.runs.bundle import write_bundle
from benchmarks.runs.folder import Results
from benchmarks.runs.reopen import reopened
from benchmarks.scoring.compare import compare_runs
from datamodules.errors import UserError, unknown
from datamodules.files.cache import write_json, write_text
from datamodules.files.outputs import check_folder, output_folder
from datamodules.section import Use
from datamodules.settings import TaskSettings
from lit_modules.baselines.finetuned import FineTuned
from lit_modules.baselines.floors import Floor
from lit_modules.encoders.onnx import check_onnx, write_onnx
from lit_modules.llm.hybrid import HybridModel
from lit_modules.recommenders import related
from lit_modules.settings import ClassifierSettings, FineTunedSettings, LanguageModelSettings
from lit_modules.standalone.predictor import THRESHOLDS
from lit_modules.system import System

FORMATS = ("native", "onnx")
TRANSFORMERS_CARD = """---
library_name: transformers
{base}---

# {tasks} by {method}

Made with aislebench from {model}, whose licence applies. Any adapter is folded into the weights.

## Prompt

`prompt.json` holds each task's wording and limits. Under `example`, it has a whole prompt as the model saw it, with the
model's output. Write prompts in that form and decode greedily. The example is a row of the test data.
"""
PLAIN_CARD = "# {tasks} by {method}\n\nMade with aislebench. `prompt.json` names each task's inputs.\n"
THRESHOLD = """

## Threshold

Answer `positive` where its logit exceeds the other label's by more than `log_odds`. Both are in `thresholds.json`."""
PREDICTOR = """## Use

The folder holds the code that it needs, and `requirements.txt` lists the libraries. With the folder at `model`:

```python
import sys

sys.path.insert(0, "model")
from predictor import load

predictions = load("model").predict([{row}])
```"""
SERVER = """## Use

The model stays on its server. `prompt.json` has the wording, and under `example` the turns of one request.

```python
from openai import OpenAI

client = OpenAI(base_url={url})
reply = client.chat.completions.create(model={model}, messages=[{{"role": "user", "content": "..."}}], temperature=0)
```"""
CAUSAL = """```python
import json

from transformers import pipeline

prompt = json.load(open("model/prompt.json", encoding="utf-8"))[{task}]["example"]["prompt"]
written = pipeline("text-generation", "model")(prompt, return_full_text=False, do_sample=False, max_new_tokens={limit})
```"""
NO_REPEAT = """

The scores were measured with a ban on repeating {size} tokens of the output, which spares words and numbers.
transformers' `no_repeat_ngram_size` is stricter: it alters those, and forbids copying from a causal model's prompt."""
SCORES = """
## Scores

Brackets are 95% intervals. The scores were measured in {precision} before this export.

{scores}"""


def export_model(results: Results, out: Path, force: bool, format: str = "native") -> None:
    settings = results.settings
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if format == "onnx":
        if not isinstance(settings, ClassifierSettings):
            raise UserError(f"--format onnx is for `encoder` and `bert`, not for '{settings.method}'. Leave it out.")
        check_onnx()
    check_folder(out, force)
    # 8-bit weights are too coarse to hold an adapter.
    needs_data = settings.kind != "causal" and not isinstance(settings, FineTunedSettings)
    system = reopened(results, needs_data=needs_data, load_in_8bit=False, device="cpu")
    with output_folder(out, force) as draft:
        usage = write_system(results, system, draft)
        if loaders := system.loaders():
            write_bundle(draft, loaders)
            row = json.dumps(dict.fromkeys(system.only_task().settings.prompt.fields, "..."))
            usage = f"{PREDICTOR.format(row=row)}\n\n{usage}".strip()
        if format == "onnx":
            assert isinstance(system, FineTuned)
            usage += f"\n\n{write_onnx(system.network, system.max_length, draft)}"
        write_text(draft / "README.md", _model_card(results, usage, (draft / "config.json").exists()))


def _is_table(results: Results, system: System) -> bool:
    """A system that needs the catalogue's features is exported as what it recommends beside each item."""
    if not any(task.has_items for task in system.tasks.values()):
        return False
    has_tokens = isinstance(system, HybridModel) and (system.features() or getattr(system, "has_start", False))
    if has_tokens and not results.choice:
        raise UserError(
            f"'{system.name}' in {results.folder} cannot be exported, since it needs its items' features. "
            "Use `lightning predict` with it."
        )
    return bool(has_tokens) or isinstance(system, Floor | Ensemble) or type(system).export is System.export


def write_system(results: Results, system: System, folder: Path) -> str:
    """Gives what the model card must say of its use."""
    folder.mkdir()
    settings = results.settings
    write_json(folder / "prompt.json", _prompts(results))
    if isinstance(settings, LanguageModelSettings) and settings.served:
        return SERVER.format(url=json.dumps(settings.endpoint.url), model=json.dumps(settings.model))
    if _is_table(results, system):
        related.write_related(system, folder)
        return related.USAGE
    if type(system).export is System.export:
        raise UserError(f"'{settings.method}' has no `export`. Use `lightning predict` with {results.folder}.")
    system.export(folder)
    usage = system.usage()
    if isinstance(system, Ensemble):
        for name, (run, member) in system.named_members().items():
            usage += f"\n\n## The folder `{name}`\n\n{write_system(run, member, folder / name)}".replace(
                "## Use\n\n", ""
            )
    if settings.kind == "causal":
        name = settings.task[0]
        usage += CAUSAL.format(task=json.dumps(name), limit=settings.tasks[name].max_new_tokens)
    task = settings.tasks[settings.task[0]]
    if task.no_repeat and task.format.kind == "text" and settings.needs_model:
        usage += NO_REPEAT.format(size=task.no_repeat)
    return usage + _write_threshold(system, folder)


def _prompts(results: Results) -> dict[str, Any]:
    settings = results.settings
    keys = {*TaskSettings.keys_for(Use.WEIGHTS), "shots"}
    prompts = {name: settings.tasks[name].model_dump(include=keys) for name in settings.task}
    for sample in results.samples():
        if sample["system"] == settings.method:
            example = {"prompt": sample["prompt"], "output": sample["output"], "prediction": sample["prediction"]}
            prompts[sample["task"]].setdefault("example", example)
    return prompts


def _write_threshold(system: System, folder: Path) -> str:
    """Gives what the model card must say of it."""
    chosen = {
        name: {"positive": system.tasks[name].settings.format.positive, "log_odds": threshold}
        for name, threshold in system.thresholds.items()
        if threshold is not None
    }
    if not chosen:
        return ""
    write_json(folder / THRESHOLDS, chosen)
    return THRESHOLD


def _model_card(results: Results, usage: str, is_transformers: bool) -> str:
    settings = results.settings
    base = settings.model or ""
    comparison = compare_runs([results])
    for entry in (entry for entries in comparison.entries.values() for entry in entries):
        entry.results[0]["data"] = Path(entry.results[0]["data"]).name  # A model card is often published.
    opening = (TRANSFORMERS_CARD if is_transformers else PLAIN_CARD).format(
        base="" if Path(base).is_absolute() or ":" in base else f"base_model: {json.dumps(base)}\n",
        tasks=", ".join(settings.task),
        method=settings.method,
        model=Path(base).name if Path(base).is_absolute() else base,
    )
    if results.choice:
        title, _, rest = opening.rpartition("\n\nMade with")
        opening = f"{title}\n\n{escaped(' '.join(results.choice['words']))}\n\nMade with{rest}"
    precision = "8 bits" if getattr(settings, "load_in_8bit", False) else settings.dtype
    return opening + (usage and f"\n{usage}\n") + SCORES.format(precision=precision, scores=markdown(comparison, None))
