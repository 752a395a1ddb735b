"""The table and the charts of a choice."""

from html import escape
from typing import Any

import plotly.graph_objects as go

from benchmarks.report.charts import figure_of
from benchmarks.report.tables import Sheet


def race_sheet(choice: dict[str, Any]) -> Sheet:
    rows = [
        {
            "system": trial["system"],
            "trained on": trial["train_rows"] or None,
            choice["metric"]: trial["score"],
            "scored on": trial["validation_rows"],
            "fit s": trial["fit_seconds"] or None,
            "s per million": trial["seconds_per_million_rows"],
        }
        for trial in choice["trials"]
    ]
    return Sheet("The race, on validation", rows)


def _frontier(choice: dict[str, Any]) -> go.Figure:
    last = {trial["system"]: trial for trial in choice["trials"]}
    trials = sorted(last.values(), key=lambda trial: trial["seconds_per_million_rows"])
    front = [
        trial for place, trial in enumerate(trials) if all(trial["merit"] > other["merit"] for other in trials[:place])
    ]

    def points(rows: list[dict[str, Any]], **style: Any) -> go.Scatter:
        seconds = [row["seconds_per_million_rows"] for row in rows]
        return go.Scatter(x=seconds, y=[row["score"]["value"] for row in rows], **style)

    traces = [points(front, name="frontier", mode="lines", line={"shape": "hv", "color": "#9aa0a6"})]
    traces += [points([trial], name=escape(trial["system"]), mode="markers", marker={"size": 11}) for trial in trials]
    return figure_of("Validation against cost", traces, "seconds per million rows", choice["metric"], xaxis_type="log")


def choice_charts(choice: dict[str, Any]) -> dict[str, go.Figure]:
    charts = {"frontier": _frontier(choice)}
    if calibration := choice["calibration"]:
        curve = calibration["curve"]
        line = go.Scatter(x=[point["coverage"] for point in curve], y=[point["precision"] for point in curve])
        charts["coverage"] = figure_of("Precision against coverage", [line], "share of rows answered", "precision")
    return charts
