"""`lightning export`: a plain transformers model with its prompts and a model card."""

import json
from pathlib import Path

from benchmarks.report.tables import markdown
from benchmarks.runs.folder import Results
from benchmarks.runs.reopen import reopened
from benchmarks.runs.run import system_class
from benchmarks.scoring.compare import compare_runs
from datamodules.errors import UserError
from datamodules.files.cache import write_json, write_text
from datamodules.files.outputs import check_folder, output_folder
from lit_modules.adapters.card import PROMPT_KEYS
from lit_modules.baselines.finetuned import FineTuned
from lit_modules.llm.module import LanguageModel

CARD = """---
library_name: transformers
{base}---

# {tasks} by {method}

Made with aislebench from {model}, whose licence applies. Any adapter is folded into the weights.

## Prompt

`prompt.json` holds each task's wording and limits. Under `example`, it has a whole prompt as the model saw it, with the
model's output. Write prompts in that form and decode greedily. The example is a row of the test data.

## Scores

Brackets are 95% intervals. The scores were measured in {precision} before this export.

{scores}"""


def export_model(results: Results, out: Path, force: bool) -> None:
    settings, card = results.settings, results["card"] or {}
    if not issubclass(system_class(settings), LanguageModel | FineTuned) or card.get("features"):
        raise UserError(
            f"'{settings.method}' in {results.folder} is not a plain transformers model"
            + (", since it needs its feature tokens" if card.get("features") else "")
            + ". Use `lightning predict` with it."
        )
    check_folder(out, force)
    # 8-bit weights are too coarse to hold an adapter.
    system = reopened(results, needs_data=False, load_in_8bit=False, device="cpu")
    prompts = {name: settings.tasks[name].model_dump(include={*PROMPT_KEYS, "shots"}) for name in settings.task}
    for sample in (own for own in results.samples() if own["system"] == settings.method):
        prompts[sample["task"]].setdefault("example", {key: sample[key] for key in ("prompt", "output", "prediction")})
    base, comparison = settings.model or "", compare_runs([results])
    for entry in (entry for entries in comparison.entries.values() for entry in entries):
        entry.results[0]["data"] = Path(entry.results[0]["data"]).name  # A model card is often published.
    text = CARD.format(
        base="" if Path(base).is_absolute() or ":" in base else f"base_model: {json.dumps(base)}\n",
        tasks=", ".join(settings.task),
        method=settings.method,
        model=Path(base).name if Path(base).is_absolute() else base,
        precision="8 bits" if settings.load_in_8bit else settings.dtype,
        scores=markdown(comparison, None),
    )
    with output_folder(out, force) as draft:
        assert isinstance(system, LanguageModel | FineTuned)
        system.export(draft)
        write_json(draft / "prompt.json", prompts)
        write_text(draft / "README.md", text)
