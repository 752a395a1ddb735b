"""The papers' own figures. They are shown only beside a run on official data, and never as ours."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.layers import read_yaml


def reported(task: str, data: str, study: str | None) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """The title, header and rows of the study's table, or else of the paper's main one."""
    if data != "official":
        return
    tables = [table for table in read_yaml(Path(__file__).with_suffix(".yaml"))["tables"] if task in table["tasks"]]
    for table in [table for table in tables if study in table["studies"]] or tables[:1]:
        place = table["tasks"].index(task)
        rows = [[name, *(f"{value:.4f}" for value in values[place])] for name, values in table["rows"].items()]
        yield f"{task}: reported in {table['source']}, not measured here", ["system", *table["columns"]], rows
