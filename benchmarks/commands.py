"""What the command line and Python can do. Each function imports only what it needs, to start quickly."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.config import Request, resolve
from benchmarks.console import quiet_libraries, show
from benchmarks.report.terminal import grid, rows_line, run_report

if TYPE_CHECKING:
    from benchmarks.runs.folder import Results

Place = str | Path


def run(out: Place | None = None, dry_run: bool = False, **settings: Any) -> "Results | None":
    """Train and score one method. Returns the content of `results.json`, or None for a dry run."""
    resolved = resolve(Request.of(**settings))
    with quiet_libraries():
        from benchmarks.runs.run import Run

        planned = Run(resolved, out)
        if dry_run:
            show(*(f"{name}: {rows_line(task.summary())}" for name, task in planned.data.tasks.items()))
            if planned.system:
                show(
                    planned.system.plan()
                    or f"Would run {resolved.method} on {resolved.model} in {planned.settings.dtype}."
                )
            show(
                f"{'Already finished in' if planned.folder.finished else 'Would write'} {planned.folder.path}"
            )
            return None
        results = planned.carry_out()
    show(*run_report(results, resolved.prices))
    return results


def data(**settings: Any) -> None:
    """Fetch and check a task's data, count its rows and show a prompt."""
    resolved = resolve(Request.of(**settings))
    with quiet_libraries():
        from benchmarks.runs.run import load_data

        module = load_data(resolved)
    for name, task in module.tasks.items():
        summary, rows = task.summary(), []
        for split, pool in task.pools.items():
            labels = pool["label"].value_counts().items() if "label" in pool else ()
            counts = (len(pool), pool["group"].nunique(), summary[split]["used"])
            rows.append(
                [
                    split,
                    *(f"{count:,}" for count in counts),
                    ", ".join(f"{label} {count:,}" for label, count in labels),
                ]
            )
        example = (task.train if resolved.trains else task.test).take([0])[0]
        show(
            f"{name} on {task.settings.data}",
            grid(["split", "rows", "groups", "used", "labels"], rows),
            rows_line(summary),
        )
        show(
            f"\nA prompt and its answer, before any cut:\n\n{task.prompt(example).plain_text()} {task.answer(example)}\n"
        )


def tasks(**settings: Any) -> None:
    """List the tasks, methods, profiles and studies."""
    request = Request.of(**settings)
    for section in ("tasks", "methods", "profiles", "studies"):
        show(
            grid(
                [section, ""],
                ([name, entry.get("about")] for name, entry in request.declared(section).items()),
            )
        )
