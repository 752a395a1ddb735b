"""`lightning export`: a plain transformers model with its prompts and a model card."""

import json
from pathlib import Path

from benchmarks.report.tables import markdown
from benchmarks.runs.assembly import system_class
from benchmarks.runs.folder import Results
from benchmarks.runs.reopen import reopened
from benchmarks.scoring.compare import compare_runs
from datamodules.errors import UserError
from datamodules.files.cache import write_json, write_text
from datamodules.files.outputs import check_folder, output_folder
from datamodules.section import Use
from datamodules.settings import TaskSettings
from lit_modules.system import System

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
SCORES = """
## Scores

Brackets are 95% intervals. The scores were measured in {precision} before this export.

{scores}"""


def export_model(results: Results, out: Path, force: bool) -> None:
    settings = results.settings
    kind = system_class(settings)
    has_tokens = settings.kind == "fused" and results["card"].get("features")
    if kind.export is System.export or has_tokens or settings.served:
        reason = ", since it needs its feature tokens" if has_tokens else ""
        raise UserError(
            f"'{settings.method}' in {results.folder} cannot be exported{reason}. Use `lightning predict` with it."
        )
    check_folder(out, force)
    # 8-bit weights are too coarse to hold an adapter.
    needs_data = settings.kind == "fused" or not settings.needs_model
    system = reopened(results, needs_data=needs_data, load_in_8bit=False, device="cpu")
    keys = {*TaskSettings.keys_for(Use.WEIGHTS), "shots"}
    prompts = {name: settings.tasks[name].model_dump(include=keys) for name in settings.task}
    for sample in results.samples():
        if sample["system"] == settings.method:
            example = {"prompt": sample["prompt"], "output": sample["output"], "prediction": sample["prediction"]}
            prompts[sample["task"]].setdefault("example", example)
    with output_folder(out, force) as draft:
        draft.mkdir()
        system.export(draft)
        write_json(draft / "prompt.json", prompts)
        write_text(draft / "README.md", _model_card(results, system.usage()))


def _model_card(results: Results, usage: str) -> str:
    settings = results.settings
    base = settings.model or ""
    comparison = compare_runs([results])
    for entry in (entry for entries in comparison.entries.values() for entry in entries):
        entry.results[0]["data"] = Path(entry.results[0]["data"]).name  # A model card is often published.
    opening = (TRANSFORMERS_CARD if settings.needs_model else PLAIN_CARD).format(
        base="" if Path(base).is_absolute() or ":" in base else f"base_model: {json.dumps(base)}\n",
        tasks=", ".join(settings.task),
        method=settings.method,
        model=Path(base).name if Path(base).is_absolute() else base,
    )
    precision = "8 bits" if getattr(settings, "load_in_8bit", False) else settings.dtype
    return opening + (usage and f"\n{usage}\n") + SCORES.format(precision=precision, scores=markdown(comparison, None))
