"""`lightning explain`: the model's own account of a choice, asked as one more turn of the same chat."""

from dataclasses import replace
from typing import Any

from benchmarks.runs.folder import Results
from benchmarks.runs.reopen import reopened
from datamodules.errors import UserError
from datamodules.formats.items import picks
from datamodules.prompts import Part
from lit_modules.llm.module import LanguageModel

QUESTION = "You chose {title}. What are the given items for, and why does this one go with them?"
OPENING = "The items"
"""Without a start, a tuned model would only say Yes or a letter again."""
LIMIT = 160


def explanation(results: Results, id_: str, question: str | None) -> dict[str, Any]:
    method = results.settings.method
    samples = [row for row in results.samples() if row["system"] == method and "candidate_ids" in row["inputs"]]
    if not any(row["prompt"] for row in samples) or results.settings.served:
        raise UserError(f"{results.folder} is not a run of a local language model on bundles or reranking.")
    if not (sample := next((row for row in samples if row["id"] == id_ and row["valid"]), None)):
        raise UserError(f"The run answered no question with the id '{id_}'. Its ids are like '{samples[0]['id']}'.")
    system = reopened(results)
    task = system.tasks[sample["task"]]
    assert isinstance(system, LanguageModel)
    system.optimize_for_inference()
    item = next(filter(None, picks(sample["prediction"])))
    example = task.test.pick([id_]).take([0])[0]
    example = replace(example, fields=sample["inputs"])  # These hold the shortlist of a whole catalogue.
    title_of = dict(zip(task.catalogue.ids, task.catalogue.titles, strict=True))
    system.describe_items(task, [example, *task.shots], must_have_photos=False)
    shown, said = system.asked_about(example, item)
    first = task.prompt(shown, system.extra_fields)
    asked = question or QUESTION.replace("{title}", title_of[item])
    prompt = replace(first, questions=(*first.questions, (Part(asked),)), answers=(*first.answers, (Part(said),)))
    return {
        "given": example.fields["context"],
        "chosen": title_of[item],
        "target": title_of[example.target],
        "prompt": system.encoded(task, [prompt], [LIMIT])[0].text,
        "explanation": system.reply([prompt], LIMIT, task, OPENING)[0],
    }
