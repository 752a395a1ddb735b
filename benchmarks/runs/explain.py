"""`lightning explain`: the model's own account of a choice, asked as one more turn of the same chat."""

from dataclasses import replace
from typing import Any

from benchmarks.runs.folder import Results
from benchmarks.runs.reopen import reopened
from datamodules.errors import UserError
from datamodules.formats.items import picks
from datamodules.prompts import Part
from lit_modules.features.summaries import ItemSteps
from lit_modules.llm.module import LanguageModel

QUESTION = "You chose {title}. What are the given items for, and why does this one go with them?"
OPENING = "The items"
"""Without a start, a tuned model would only say Yes or a letter again."""
LIMIT = 160


def explanation(results: Results, id_: str, question: str | None) -> dict[str, Any]:
    method = results.settings.method
    samples = [own for own in results.samples() if own["system"] == method and "candidate_ids" in own["inputs"]]
    if not any(own["prompt"] for own in samples) or results.settings.api:
        raise UserError(f"{results.folder} is not a run of a local language model on bundles or reranking.")
    if not (sample := next((own for own in samples if own["id"] == id_ and own["valid"]), None)):
        raise UserError(f"The run answered no question with the id '{id_}'. Its ids are like '{samples[0]['id']}'.")
    system = reopened(results)
    task = system.tasks[sample["task"]]
    assert isinstance(system, LanguageModel)
    system.on_predict_start()
    item, example = next(filter(None, picks(sample["prediction"]))), task.test.pick([id_]).take([0])[0]
    title_of = dict(zip(example.fields["candidate_ids"], example.fields["candidates"], strict=True))
    ItemSteps(system.settings).describe(task, [example, *task.shots], must_have_photos=False)
    shown, said = system.asked_about(example, item)
    first, asked = task.prompt(shown, system.dress), question or QUESTION.replace("{title}", title_of[item])
    prompt = replace(first, questions=(*first.questions, (Part(asked),)), answers=(*first.answers, (Part(said),)))
    return {
        "given": example.fields["context"],
        "chosen": title_of[item],
        "target": title_of[example.target],
        "prompt": system.encoded(task, [prompt], [LIMIT])[0].text,
        "explanation": system.reply([prompt], LIMIT, task, OPENING)[0],
    }
