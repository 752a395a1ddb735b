"""`--predictions`: the answers of a system that the shop already has."""

from collections.abc import Sequence
from pathlib import Path

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.files.tables import Cell
from datamodules.formats.tags import OUTSIDE
from datamodules.sources.choose import table_layout
from datamodules.sources.columns import listed, open_table, text
from datamodules.task import Task
from lit_modules.system import Answer, System


class GivenAnswers(System):
    needs_model = False

    def check(self) -> None:
        if not self.settings.predictions:
            raise UserError("This method scores a file of answers. Name it with --predictions FILE.")
        task, more = self.only_task(), {"prediction": ["predicted", "output", "answer"]}
        table = open_table(Path(self.settings.predictions), {}, ["id", "prediction"], [], more)
        self.given: dict[str, Cell] = {}
        for number, cells in table:
            if self.given.setdefault(text(cells["id"]), cells["prediction"]) != cells["prediction"]:
                raise table.error(number, f"an earlier row has another prediction for '{cells['id']}'. Keep one.")
        if missing := [id_ for id_ in task.test.column("id") if id_ not in self.given]:
            raise UserError(
                f"{table.path} lacks {len(missing):,} of the {len(task.test):,} test examples, such as '{missing[0]}'. "
                "Add them; an empty prediction counts as wrong. A run of --method floors lists them in samples.jsonl."
            )

    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        layout, answers = None if task.has_items else table_layout(task.settings), []
        for example in examples:
            cell, fields, kind = self.given[example.id], example.fields, task.settings.format.kind
            if layout:
                try:
                    prediction = layout.target_of(fields, cell)
                    answer = Answer(example, prediction, bool(prediction))
                except ValueError:
                    answer = Answer(example, [OUTSIDE] * len(fields["tokens"]) if kind == "tags" else None, False)
            else:
                ranking = [
                    id_ if id_ in fields["candidate_ids"] else None for id_ in dict.fromkeys(listed(cell, r"[\s,;|]+"))
                ]
                first = next(iter(ranking), None)
                answer = (
                    Answer(example, ranking, any(ranking)) if kind == "ranking" else Answer(example, first, bool(first))
                )
            answer.output = text(cell)
            answers.append(answer)
        return answers
