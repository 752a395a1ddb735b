"""A run, its data and the catalogue of tasks, as the terminal shows them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from benchmarks.report.reported import reported
from benchmarks.settings import Prices
from datamodules.settings import TaskSettings

MAX_CLASS_ROWS = 25
MAX_CONFUSED_ROWS = 5


def grid(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, padding=(0, 1))
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    return table


def with_interval(estimate: Mapping[str, float], sign: str = "") -> str:
    return f"{estimate['value']:{sign}.3f} [{estimate['low']:{sign}.3f},{estimate['high']:{sign}.3f}]"


def price_per_thousand(result: Mapping[str, Any], remote: bool, prices: Prices) -> float | None:
    """A server charges by the token, and a local model by the hour."""
    cost = result["cost"]
    if not remote:
        total = None if prices.device_hour is None else prices.device_hour * cost["predict_seconds"] / 3600
    elif prices.million_prompt_tokens is None or prices.million_output_tokens is None:
        total = None
    else:
        total = (
            prices.million_prompt_tokens * cost["prompt_tokens"] + prices.million_output_tokens * cost["output_tokens"]
        ) / 1e6
    return None if total is None else total * 1000 / result["n"]


def account_lines(rows: Mapping[str, Any]) -> Iterator[str]:
    """Says which header became which column, and what became of every row. Runs of release 0.2 have no account."""
    if not (account := rows.get("account")):
        return
    if account["columns"]:
        found = (f"{name} from '{header}'" if header else f"no {name}" for name, header in account["columns"].items())
        yield f"Columns: {', '.join(found)}."
    left_out = account["read"] - account["used"]
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in account["left_out"].items())
    line = f"{account['read']:,} {account['unit']} read = {account['used']:,} used + {left_out:,} left out"
    yield f"{line}: {reasons}." if reasons else f"{line}."
    if account["split"]:
        yield f"Split {account['split']}."


def rows_line(rows: Mapping[str, Any], trained: Mapping[str, Any] | None = None) -> str:
    train = trained or rows["train"]
    test = rows["test"]
    line = (
        f"Used {train['used']:,} of {train['available']:,} training rows "
        f"and {test['used']:,} of {test['available']:,} test rows."
    )
    if rows["leaks_removed"] and "account" not in rows:
        line += f" Left out {rows['leaks_removed']:,} rows that overlap a held-out split."
    counts = [f"{count:,} {what}" for what, count in rows.get("counts", {}).items() if count]
    return f"{line} {'; '.join(counts)}." if counts else line


def _score_cell(metrics: Mapping[str, Mapping[str, float]], name: str) -> str:
    """Among many metrics, only the headline has room for its interval."""
    return (
        with_interval(metrics[name])
        if len(metrics) <= 5 or name == next(iter(metrics))
        else f"{metrics[name]['value']:.3f}"
    )


def _lacks_gains(task: TaskSettings) -> bool:
    return task.format.kind == "label" and task.prompt.fields[:2] == ["query", "title"] and not task.label_gains


def _class_tables(result: Mapping[str, Any], kind: str) -> Iterator[Any]:
    classes = list(result.get("by_class", {}).items())
    if len(classes) > MAX_CLASS_ROWS:
        yield f"The {MAX_CLASS_ROWS} most common of {len(classes):,}. results.json has them all."
        classes = sorted(classes, key=lambda pair: -pair[1]["support"])[:MAX_CLASS_ROWS]
    if classes:
        word = {"tags": "type", "attributes": "attribute"}.get(kind, "label")
        names = ("precision", "recall", "f1")
        rows = ([label, *(f"{row[name]:.3f}" for name in names), row["support"]] for label, row in classes)
        yield grid([f"{word} ({result['system']})", *names, "support"], rows)
    if result.get("confused"):
        pairs = ([true, given or "(invalid)", count] for true, given, count in result["confused"][:MAX_CONFUSED_ROWS])
        yield grid(["most confused: truth", "answer", "rows"], pairs)
    if "threshold" in result:
        yield f"The threshold, chosen for F1 on validation, is at log-odds of {result['threshold']:.2f}."
    if result.get("invented_values"):
        yield f"{result['invented_values']:,} predicted values are nowhere in their input."


def run_report(run: Any, prices: Prices) -> Iterator[Any]:
    """`run` is a `Results`."""
    for task, rows in run["rows"].items():
        results = [result for result in run["results"] if result["task"] == task]
        if not results:
            continue
        metrics = list(results[0]["metrics"])
        model = f", {run.settings.model}" if results[0]["cost"]["prompt_tokens"] or run.settings.served else ""
        yield f"\n{task} on {results[0]['data']}{model}"
        yield grid(
            ["system", "decoding", *metrics],
            (
                [
                    result["system"] + " (floor)" * result["floor"],
                    result["decoding"],
                    *(_score_cell(result["metrics"], name) for name in metrics),
                ]
                for result in results
            ),
        )
        first = results[0]
        yield from _class_tables(first, run.settings.tasks[task].format.kind)
        if _lacks_gains(run.settings.tasks[task]):
            yield "To rank each query's products too, say what each label is worth with `gains`."
        trained = (run["card"] or {}).get("examples", {}).get(task)
        yield from account_lines(rows)
        if run.settings.tasks[task].data_version == 1 and first["data"] != "demo":
            yield "The data was read by the rules of data_version 1, which can leak. Use --set data_version=2."
        yield f"{rows_line(rows, trained)} The 95% intervals resample {first['groups']:,} groups."
        if any(result["decoding"] == "constrained" for result in results):
            yield "`predict` gives the constrained answers, which keep every valid free one."
        if not first["floor"]:
            yield _cost_line(first, price_per_thousand(first, run.settings.served, prices))
        for title, header, figures in reported(task, first["data"], None):
            yield from (title, grid(header, figures))
    if run.checkpoint:
        yield f"Checkpoint: {run.checkpoint}"
    yield f"Device: {run['device']}"
    yield f"Run: {run.folder}"


def _cost_line(result: Mapping[str, Any], price: float | None) -> str:
    cost = result["cost"]
    blocked = f" The server blocked {result['blocked']:,} rows." if result.get("blocked") else ""
    return (
        f"Cut {result['prompts_cut']:,} prompts; {result['outputs_at_limit']:,} outputs hit their limit.{blocked}\n"
        f"Cost: {cost['fit_seconds']:.1f} s to fit, {cost['predict_seconds']:.1f} s to predict, "
        f"{cost['prompt_tokens']:,} prompt and {cost['output_tokens']:,} output tokens, "
        f"{cost['peak_memory_mb']:,.0f} MB at the peak"
        + ("." if price is None else f", {price:.4g} per 1,000 predictions.")
    )
