"""`compare --ratings` and `--judge`: a comparison, with win rates for its writing tasks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from benchmarks.config import Request
from benchmarks.console import note
from benchmarks.judging.judge import Duel, Judge
from benchmarks.judging.outputs import text_tables, written
from benchmarks.judging.ratings import read_ratings
from benchmarks.judging.win_rates import PEOPLE, shares_of, win_rate_rows
from benchmarks.layers import validated
from benchmarks.scoring.compare import Comparison
from datamodules.errors import UserError, unknown
from datamodules.section import Section
from lit_modules.settings import Endpoint, RequestSettings


class JudgeSettings(Section):
    model: str | None = None
    limit: PositiveInt = 200
    endpoints: dict[str, Endpoint] = {}
    requests: RequestSettings = RequestSettings()


class Judging:
    def __init__(self, comparison: Comparison, ratings: Sequence[Any], judge: str | None, request: Request) -> None:
        self.comparison = comparison
        self.examples = {table: written(comparison, table) for table in text_tables(comparison)}
        if not self.examples:
            raise UserError("--ratings and --judge need a writing task with two systems or floors. Leave them out.")
        votes = [vote for path in ratings for vote in read_ratings(Path(path), self.examples)]
        self.people = {table: shares_of(vote for task, vote in votes if task == table) for table in self.examples}
        given = {key: request.chosen(key) for key in JudgeSettings.model_fields if request.chosen(key) is not None}
        self.settings = validated(JudgeSettings, given)
        self.judge = Judge(self._endpoint(judge), self.settings.requests) if judge else None

    def _endpoint(self, name: str) -> Endpoint:
        named = self.settings.endpoints
        if named and name not in named and "/" not in name:
            raise unknown("endpoint", name, named)
        endpoint = named.get(name) or validated(Endpoint, {"url": name}, "judge.")
        if not (model := self.settings.model or endpoint.model):
            raise UserError("--judge needs the name of its model. Add --model NAME.")
        return endpoint.model_copy(update={"model": model})

    def _duels(self, table: str) -> list[Duel]:
        """The judge gets the pairs that are tested or were rated, on the first examples and on all rated ones."""
        entries = self.comparison.headlines(table)
        labels = [entry.label for entry in entries]
        instruction = entries[0].tallies[0].settings.prompt.instruction
        tested = [(pair.system, pair.against) for pair in self.comparison.pairs if pair.task == table]
        duels = []
        for pair in dict.fromkeys(
            [*(tuple(sorted(pair, key=labels.index)[::-1]) for pair in tested), *self.people[table]]
        ):
            rated = self.people[table].get((pair[0], pair[1]), {})
            rows = enumerate(self.examples[table])
            asked = [row for place, row in rows if place < self.settings.limit or (row.group, row.id) in rated]
            duels += [Duel(instruction, row, pair[0], pair[1]) for row in asked]
        return duels

    def plan(self) -> str:
        assert self.judge
        return self.judge.plan([duel for table in self.examples for duel in self._duels(table)])

    def judged(self) -> Comparison:
        rows = {}
        for table, people in self.people.items():
            rows[table] = list(win_rate_rows(people, PEOPLE))
            if self.judge:
                shares = shares_of(self.judge.votes(self._duels(table)))
                rows[table] += win_rate_rows(shares, f"model-judged ({self.judge.client.endpoint.model})", people)
        if self.judge and self.judge.unread:
            note(f"{self.judge.unread:,} replies of the judge named no winner, and count as ties.")
        return replace(self.comparison, win_rates=rows)
