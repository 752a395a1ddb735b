"""The report's charts. Each function gives None where the runs have nothing to show."""

from collections import defaultdict
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from benchmarks.report.tables import cost_row
from benchmarks.scoring.compare import Comparison
from benchmarks.scoring.systems import Entry, question_settings, series_names
from benchmarks.settings import Prices

GREY = "#9aa0a6"
COLOURS = qualitative.Plotly
# The legend stands below the plot, since names are long and a phone is narrow.
COST_LAYOUT: dict[str, Any] = {"xaxis_type": "log", "height": 440, "legend": {"orientation": "h", "y": -0.3}}


def _plain(text: str) -> str:
    """Plotly reads some HTML in labels."""
    return escape(text, quote=False)


def figure_of(title: str, traces: Sequence[Any], x: str = "", y: str = "", **layout: Any) -> go.Figure:
    margin = {"l": 10, "r": 10, "t": 50, "b": 10}
    defaults = {"template": "plotly_white", "height": 360, "margin": margin, "title_font_size": 15}
    return go.Figure(traces).update_layout(
        defaults | layout, title_text=_plain(title), xaxis_title=_plain(x), yaxis_title=_plain(y)
    )


def _colour(comparison: Comparison, label: str) -> str:
    labels = list(dict.fromkeys(run.label for run in comparison.runs))
    return COLOURS[labels.index(label) % len(COLOURS)] if label in labels else GREY


def _errors(entries: Sequence[Entry]) -> dict[str, Any]:
    return {
        "array": [entry.headline["high"] - entry.headline["value"] for entry in entries],
        "arrayminus": [entry.headline["value"] - entry.headline["low"] for entry in entries],
        "thickness": 1,
    }


def _with_floor(figure: go.Figure, entries: Sequence[Entry]) -> go.Figure:
    if floors := [entry for entry in entries if entry.floor]:
        best = max(floors, key=lambda entry: entry.merit)
        figure.add_hline(
            best.headline["value"], line={"dash": "dot", "color": GREY}, annotation_text=_plain(best.label)
        )
    return figure


def leaderboard(comparison: Comparison, task: str) -> go.Figure:
    ranked = sorted(comparison.headlines(task), key=lambda entry: entry.merit)
    held = [entry for entry in comparison.entries[task] if entry.decoding == "constrained"]
    bars = go.Bar(
        y=[_plain(entry.label) for entry in ranked],
        x=[entry.headline["value"] for entry in ranked],
        error_x=_errors(ranked),
        orientation="h",
        marker_color=[_colour(comparison, entry.label) for entry in ranked],
        showlegend=False,
        name="",
    )
    marks = go.Scatter(
        y=[_plain(entry.label) for entry in held],
        x=[entry.headline["value"] for entry in held],
        mode="markers",
        marker={"symbol": "diamond", "color": "white", "size": 9, "line": {"color": "black", "width": 1}},
        name="constrained",
    )
    legend = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"}
    return figure_of(
        "Leaderboard",
        [bars, marks],
        ranked[0].measure.headline,
        height=max(360, 24 * len(ranked) + 100),
        legend=legend,
    )


def size_curve(comparison: Comparison, task: str) -> go.Figure | None:
    curves = defaultdict(list)
    trained = [entry for entry in comparison.headlines(task) if cost_row(entry, None).get("trained on")]
    for entry, name in zip(trained, series_names([entry.runs[0] for entry in trained], "train_size"), strict=True):
        curves[name].append((cost_row(entry, None)["trained on"], entry))
    traces = []
    for label, points in curves.items():
        sizes, entries = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        if len(set(sizes)) > 1:
            traces.append(
                go.Scatter(
                    x=sizes,
                    y=[entry.headline["value"] for entry in entries],
                    error_y=_errors(entries),
                    name=_plain(label),
                )
            )
    if not traces:
        return None
    figure = figure_of(
        "Score by training size", traces, "training examples", entries[0].measure.headline, xaxis_type="log"
    )
    return _with_floor(figure, comparison.entries[task])


def frontier(points: Sequence[tuple[float, float, float]]) -> go.Scatter:
    """Joins the systems that no cheaper one beats. Each point is a cost, a merit and the score to show."""
    ordered = sorted(points)
    front = [point for place, point in enumerate(ordered) if all(point[1] > other[1] for other in ordered[:place])]
    costs, _, scores = zip(*front, strict=True)
    return go.Scatter(x=costs, y=scores, name="frontier", mode="lines", line={"shape": "hv", "color": GREY})


def quality_against_cost(comparison: Comparison, task: str, prices: Prices | None) -> go.Figure | None:
    systems = [entry for entry in comparison.headlines(task) if not entry.floor]
    if not systems:
        return None
    rows = [cost_row(entry, prices) for entry in systems]
    priced = all(row["price per 1,000"] is not None for row in rows)
    costs = [row["price per 1,000" if priced else "s per 1,000"] for row in rows]
    traces = [
        frontier([(cost, entry.merit, entry.headline["value"]) for cost, entry in zip(costs, systems, strict=True)])
    ]
    traces += [
        go.Scatter(
            x=[cost],
            y=[entry.headline["value"]],
            error_y=_errors([entry]),
            mode="markers",
            marker={"size": 10, "color": _colour(comparison, entry.label)},
            name=_plain(entry.label),
        )
        for entry, cost in zip(systems, costs, strict=True)
    ]
    unit = f"{'price' if priced else 'seconds'} per 1,000 predictions"
    figure = figure_of("Quality against cost", traces, unit, systems[0].measure.headline, **COST_LAYOUT)
    return _with_floor(figure, comparison.entries[task])


def _menu(entries: list[Entry]) -> dict[str, Any]:
    """Gives a menu that shows one system's trace at a time."""
    buttons = [
        {
            "label": _plain(entry.label),
            "method": "restyle",
            "args": [{"visible": [other is entry for other in entries]}],
        }
        for entry in entries
    ]
    return {"buttons": buttons, "x": 1, "xanchor": "right", "y": 1.02, "yanchor": "bottom"}


def _most_confused(entries: list[Entry]) -> go.Figure:
    traces = []
    for entry in entries:
        pairs = entry.results[0]["confused"]
        cells = [[_plain(true), _plain(given or "(invalid)"), count] for true, given, count in pairs]
        traces.append(
            go.Table(
                header={"values": ["truth", "answer", "rows"], "align": "left"},
                cells={"values": list(zip(*cells, strict=True)), "align": "left"},
                columnwidth=[6, 6, 1],
                visible=entry is entries[0],
            )
        )
    return figure_of("Most confused pairs", traces, "", "", updatemenus=[_menu(entries)])


def confusion(comparison: Comparison, task: str) -> go.Figure | None:
    if entries := [entry for entry in comparison.headlines(task) if "confused" in entry.results[0]]:
        return _most_confused(entries)
    entries = [entry for entry in comparison.headlines(task) if "confusion" in entry.results[0]]
    if not entries:
        return None
    labels = [_plain(label) for label in entries[0].results[0]["by_class"]]
    traces = [
        go.Heatmap(
            z=np.mean([result["confusion"] for result in entry.results], axis=0).round(1).tolist(),
            x=[*labels, "(invalid)"],
            y=labels,
            texttemplate="%{z}",
            colorscale="Blues",
            showscale=False,
            visible=entry is entries[0],
        )
        for entry in entries
    ]
    return figure_of(
        "Confusion matrix", traces, "answer", "truth", updatemenus=[_menu(entries)], yaxis_autorange="reversed"
    )


def loss_curves(comparison: Comparison, task: str) -> go.Figure | None:
    traces = []
    for entry in comparison.headlines(task):
        history = [] if entry.floor else (entry.runs[0]["card"] or {}).get("history", [])
        for name, mode in (("train/loss", "lines"), ("validation/loss", "markers")):
            if rows := [row for row in history if name in row]:
                traces.append(
                    go.Scatter(
                        x=[row["step"] for row in rows],
                        y=[row[name] for row in rows],
                        mode=mode,
                        line={"width": 1, "color": _colour(comparison, entry.label)},
                        marker={"size": 9},
                        name=_plain(entry.label),
                        legendgroup=_plain(entry.label),
                        showlegend=mode == "lines",
                    )
                )
    return figure_of("Loss: training (lines) and validation (dots)", traces, "step", "loss") if traces else None


def merge_matrix(comparison: Comparison) -> go.Figure | None:
    """Each merge's and mix's score, coloured by its share of the task's specialist's."""
    cells: dict[str, dict[str, tuple[float | None, str]]] = defaultdict(dict)
    for task in comparison.entries:
        trained = [(entry, entry.runs[0]["card"]) for entry in comparison.headlines(task) if not entry.floor]
        joint = [entry for entry, card in trained if card and (card["merge"] or len(card["prompts"]) > 1)]
        alone = [entry for entry, card in trained if card and entry not in joint]
        parents = {parent for _, card in trained if card for parent in card["parents"]}
        alone.sort(key=lambda entry: entry.runs[0]["card"].get("weights") not in parents)
        for entry in joint if alone else ():
            score = entry.headline["value"]
            reference = alone[0].headline["value"]
            kept = score / reference if reference else 1.0
            cells[entry.label][task] = kept, f"{score:.3f} ({kept:.0%})" if reference else f"{score:.3f}"
    if not cells:
        return None
    table = [[row.get(task, (None, "")) for task in comparison.entries] for row in cells.values()]
    trace = go.Heatmap(
        z=[[kept for kept, _ in row] for row in table],
        x=list(map(_plain, comparison.entries)),
        y=list(map(_plain, cells)),
        text=[[text for _, text in row] for row in table],
        texttemplate="%{text}",
        colorscale="RdYlBu",
        zmin=0,
        zmax=1.25,
        showscale=False,
        xgap=2,
        ygap=2,
    )
    layout: dict[str, Any] = {
        "height": 34 * len(cells) + 100,
        "yaxis_autorange": "reversed",
        "xaxis_showgrid": False,
        "yaxis_showgrid": False,
    }
    return figure_of("Merge matrix: score under free decoding, and the share of the specialist's", [trace], **layout)


def candidate_curves(comparison: Comparison) -> go.Figure | None:
    curves = defaultdict[str, dict[int, Entry]](dict)
    floors = set()
    for table in comparison.entries:
        entries = comparison.headlines(table)
        for entry, name in zip(entries, series_names([entry.runs[0] for entry in entries]), strict=True):
            asked = question_settings(entry.runs[0], entry.task)
            if isinstance(count := asked.pop("candidates", None), int):
                series = ", ".join(
                    [entry.label if entry.floor else name, entry.task, asked["split"], asked["negatives"]]
                )
                curves[series][count] = entry
                floors |= {series} if entry.floor else set()
    traces = [
        go.Scatter(
            x=sorted(points),
            y=[points[count].headline["value"] for count in sorted(points)],
            error_y=_errors([points[count] for count in sorted(points)]),
            line={"dash": "dot" if name in floors else "solid"},
            name=_plain(name),
        )
        for name, points in curves.items()
        if len(points) > 1
    ]
    return figure_of("Score by number of candidates", traces, "candidates", "headline metric") if traces else None


def overall_charts(comparison: Comparison) -> dict[str, go.Figure]:
    charts = {"merge_matrix": merge_matrix(comparison), "candidates": candidate_curves(comparison)}
    return {name: figure for name, figure in charts.items() if figure is not None}


def task_charts(comparison: Comparison, task: str, prices: Prices | None) -> dict[str, go.Figure]:
    charts = {
        "leaderboard": leaderboard(comparison, task),
        "size_curve": size_curve(comparison, task),
        "quality_against_cost": quality_against_cost(comparison, task, prices),
        "confusion": confusion(comparison, task),
        "loss": loss_curves(comparison, task),
    }
    return {name: figure for name, figure in charts.items() if figure is not None}
