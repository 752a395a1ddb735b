from argparse import SUPPRESS, ArgumentParser
from importlib.util import find_spec

from benchmarks import speed
from benchmarks.cli import ARGUMENTS, reported
from datamodules.errors import UserError


def main(work: str, rows: int, batch_sizes: list[int], repeats: int, **flags: object) -> None:
    if not (find_spec("lm_eval") and find_spec("trl")):
        raise UserError("The peers are not installed. In the checkout, run: pip install '.[peers]'")
    from benchmarks.config import Request, resolve
    from benchmarks.console import show
    from benchmarks.report.terminal import grid
    from benchmarks.speed.race import HEADER, race

    if work == "train":
        flags |= {"train_size": rows, "epochs": 1, "validation_size": 0, "limit": 1}
    else:
        flags |= {"limit": rows, "method": "lora" if "adapter" in flags else "zero-shot"}
    settings = resolve(Request.of(**flags))  # type: ignore[arg-type]
    table = grid(HEADER, race(settings, batch_sizes, repeats))
    show(f"{work} {settings.task[0]}, up to {rows} rows, {settings.model}", table)


if __name__ == "__main__":
    parser = ArgumentParser("python -m benchmarks.speed", description=speed.__doc__, argument_default=SUPPRESS)
    parser.add_argument("work", choices=["evaluate", "train"])
    parser.add_argument("--rows", type=int, default=128, help="examples in the job")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64], help="to try lm-eval at")
    parser.add_argument("--repeats", type=int, default=1)
    for flag in ("--task", "--data", "--profile", "--model", "--adapter", "--dtype", "--config", "--set"):
        parser.add_argument(flag, **ARGUMENTS[flag])
    raise SystemExit(reported(main, vars(parser.parse_args())))
