"""The table and the charts of a choice."""

from html import escape
from typing import Any

import plotly.graph_objects as go

from benchmarks.report.charts import COST_LAYOUT, figure_of, frontier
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
    points = {
        name: (trial["seconds_per_million_rows"], trial["merit"], trial["score"]["value"])
        for name, trial in last.items()
    }
    traces = [frontier(list(points.values()))]
    for name, (seconds, _, score) in points.items():
        marker = {"size": 15, "symbol": "star"} if name == choice["winner"] else {"size": 10}
        traces.append(go.Scatter(x=[seconds], y=[score], name=escape(name), mode="markers", marker=marker))
    return figure_of("Validation against cost", traces, "seconds per million rows", choice["metric"], **COST_LAYOUT)


def choice_charts(choice: dict[str, Any]) -> dict[str, go.Figure]:
    charts = {"frontier": _frontier(choice)}
    if calibration := choice["calibration"]:
        curve = calibration["curve"]
        line = go.Scatter(x=[point["coverage"] for point in curve], y=[point["precision"] for point in curve])
        charts["coverage"] = figure_of("Precision against coverage", [line], "share of rows answered", "precision")
    return charts
