"""People's choices, as the report's blind mode saves them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.judging.outputs import Written, fingerprint
from benchmarks.judging.win_rates import Vote
from datamodules.files.tables import Table
from datamodules.sources.columns import text

REQUIRED = ("id", "left", "right", "winner")
OPTIONAL = ("task", "left_text", "right_text")
SHARES = {"left": 1.0, "right": 0.0, "tie": 0.5}


def read_ratings(path: Path, examples: Mapping[str, Sequence[Written]]) -> Iterator[tuple[str, Vote]]:
    """`examples` are by task. Each vote names its two systems in the order of the comparison, the later first."""
    table = Table(path, {name: [name] for name in (*REQUIRED, *OPTIONAL)}, REQUIRED)
    by_id = {task: {row.id: row for row in rows} for task, rows in examples.items()}

    def known(number: int, kind: str, name: str, names: Sequence[str]) -> str:
        found = [other for other in names if other == name] or [one for one in names if one.lower() == name.lower()]
        if len(found) != 1:
            raise table.error(number, f"the {kind} '{name}' is none of {', '.join(names)}. Mend it, or pass its run.")
        return found[0]

    for number, cells in table:
        values = {name: text(cells.get(name)) for name in (*REQUIRED, *OPTIONAL)}
        only_task = next(iter(by_id)) if len(by_id) == 1 else ""
        task = known(number, "task", values["task"] or only_task, list(by_id))
        if not (row := by_id[task].get(values["id"])):
            raise table.error(
                number, f"these runs have no test example '{values['id']}'. Pass the runs that were rated."
            )
        systems = list(row.outputs)
        left, right = (known(number, "system", values[side], systems) for side in ("left", "right"))
        if left == right:
            raise table.error(number, f"'{left}' stands on both sides. Mend it.")
        for side, system in (("left", left), ("right", right)):
            if values[f"{side}_text"].lower() not in ("", fingerprint(row.outputs[system])):
                raise table.error(number, f"another text of '{system}' was rated. Pass the runs that were rated.")
        share = SHARES[known(number, "winner", values["winner"], list(SHARES))]
        if systems.index(left) > systems.index(right):
            yield task, Vote(left, right, row.id, row.group, share)
        else:
            yield task, Vote(right, left, row.id, row.group, 1 - share)
