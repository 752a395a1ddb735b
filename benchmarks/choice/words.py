"""A choice, said in sentences."""

import math
from collections.abc import Iterator
from typing import Any

from benchmarks.choice.estimate import duration
from benchmarks.report.terminal import with_interval

POWER_FACTOR = (2.8 / 1.96) ** 2
"""So many times the rows that make a difference just significant find it four times in five."""
MAX_ROWS_WORTH_NAMING = 1_000_000


def _rows_to_tell(lead: dict[str, Any]) -> str:
    difference = lead["difference"]
    half_width = (difference["high"] - difference["low"]) / 2
    rows = lead["rows"] * POWER_FACTOR * (half_width / difference["value"]) ** 2 if difference["value"] else math.inf
    if rows > MAX_ROWS_WORTH_NAMING:
        return "They are as good as equal."
    rounded = float(format(max(rows, 2 * lead["rows"]), ".2g"))
    return f"About {rounded:,.0f} test rows would tell."


def _against(lead: dict[str, Any], other: str) -> str:
    difference = with_interval(lead["difference"], "+")
    if lead["verdict"] == "cannot tell":
        return f"The test cannot tell it from {other}: {difference}. {_rows_to_tell(lead)}"
    return f"It is {lead['verdict']} than {other}: {difference}."


def _cost(choice: dict[str, Any]) -> str:
    cost = choice["cost"]
    price = cost["price_per_million_rows"]
    money = "Its price is unknown without `prices`." if price is None else f"That costs {price:,.3g}."
    line = f"A million rows take {duration(cost['seconds_per_million_rows'])} on this {choice['device']}. {money}"
    if latency := cost["latency_ms"]:
        line += f" One row takes {latency['p50']:.1f} ms at the median, and {latency['p95']:.1f} ms at p95."
    return line


def _labels(curve: dict[str, Any] | None) -> str:
    if not curve:
        return "Whether more labels would help is unknown, since it has no learning curve."
    gain = with_interval(curve["difference"], "+")
    step = f"going from {curve['from']:,} to {curve['to']:,} training rows gave {gain}"
    if curve["to"] < curve["available"]:
        return f"It has not used all {curve['available']:,} training rows yet. On validation, {step}."
    outlook = "would probably help" if curve["verdict"] == "better" else "show no clear gain"
    return f"More labels {outlook}: on validation, {step}."


def sentences(choice: dict[str, Any]) -> Iterator[str]:
    winner = choice["winner"]
    present = choice["present"]
    score = f"scores {choice['metric']} {with_interval(choice['test'])} on {choice['test_rows']:,} test rows."
    if not present:
        yield f"Ship {winner}. It {score}"
    else:
        advice = {
            "better": f"Replace {present['name']} with {winner}.",
            "worse": f"Keep {present['name']}.",
            "cannot tell": f"Keep {present['name']} for now.",
        }
        yield f"{advice[present['verdict']]} Our pick, {winner}, {score}"
        yield _against(present, present["name"])
    if rival := choice["rival"]:
        yield _against(rival, f"the simple rival, {rival['name']}")
    if choice["best"] != winner:
        yield (
            f"On validation, {choice['best']} scored higher, but it is dearer and its lead may be chance. "
            "--set prefer=score picks it."
        )
    yield _cost(choice)
    yield _labels(choice["learning_curve"])
    if choice["metric"].startswith("rouge"):
        yield (
            "ROUGE pays for copying, so it cannot settle a writing task alone. "
            "Rate the outputs in the report's blind mode, or with `compare --judge`."
        )
    if late := [name for name, reason in choice["stopped"].items() if "budget" in reason]:
        yield f"A larger --budget would go on with {', '.join(late)}."
