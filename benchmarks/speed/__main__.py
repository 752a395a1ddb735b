from argparse import SUPPRESS, ArgumentParser
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import speed
from benchmarks.cli import ARGUMENTS, reported
from benchmarks.libraries import as_program
from benchmarks.speed.markdown import print_table
from datamodules.errors import UserError

NO_PEERS = "The peers are not installed. In the checkout, run: pip install '.[peers]'"
RUN_FLAGS = ("--task", "--data", "--photos", "--profile", "--model", "--adapter", "--dtype", "--config", "--set")
RACE_FLAGS = ("--rows", "--batch-sizes", "--repeats", "--only", "--once", "--breakdown", *RUN_FLAGS)
OWN_FLAGS: dict[str, dict[str, Any]] = {
    "--rows": {"type": int, "default": 128, "help": "examples in the job"},
    "--batch-sizes": {"type": int, "nargs": "+", "default": [16, 32, 64], "help": "to try the peer at"},
    "--repeats": {"type": int, "default": 3, "help": "rounds; after the first, only each tool's best setting runs"},
    "--only": {"default": "", "metavar": "PATTERN", "help": "leave out contenders whose name does not match"},
    "--once": {"default": "", "metavar": "PATTERN", "help": "contenders that sit out after the first round"},
    "--breakdown": {"action": "store_true", "help": "race nobody, and show where our time goes"},
    "--openvino": {"metavar": "PYTHON", "help": "of an environment that has openvino-genai and optimum-intel"},
    "--layers": {"type": int, "default": 32, "help": "fewer, for a small device"},
    "--batch-size": {"type": int, "default": 64, "help": "of plain generate"},
    "--share": {"type": float, "default": 1.0, "help": "of the official sizes"},
    "--train-rows": {"type": int, "default": 128, "help": "examples to train on"},
    "--table-rows": {"type": int, "default": 1_000_000, "help": "of the larger table"},
    "--methods": {"nargs": "+", "default": ["linear", "boosted"], "help": "to time"},
    "folder": {"type": Path, "help": "for 3 GB of invented files"},
}


def against_peer(
    work: str,
    rows: int,
    batch_sizes: list[int],
    repeats: int,
    only: str,
    once: str,
    breakdown: bool = False,
    openvino: str | None = None,
    **flags: Any,
) -> None:
    if not (breakdown or (find_spec("lm_eval") and find_spec("trl"))):
        raise UserError(NO_PEERS)
    from benchmarks.config import Request, resolve
    from benchmarks.speed import race
    from benchmarks.speed.breakdown import HEADER

    if work == "train":
        flags |= {"method": "lora", "train_size": rows, "epochs": 1, "warmup": 0, "validation_size": 0, "limit": 1}
    else:
        flags |= {"limit": rows} | ({} if "adapter" in flags else {"method": "zero-shot"})
    settings = resolve(Request.of(**flags))
    if breakdown:
        print_table(HEADER, race.our_breakdown(settings))
    else:
        print_table(race.HEADER, race.race(settings, batch_sizes, repeats, only, once, openvino))


def against_sentence_transformers(
    rows: int, train_rows: int, batch_sizes: list[int], repeats: int, **flags: Any
) -> None:
    if not find_spec("sentence_transformers"):
        raise UserError(NO_PEERS)
    from benchmarks.config import Request, resolve
    from benchmarks.libraries import library_call

    flags = {
        "task": "esci",
        "validation_size": 0,
        **flags,
        "method": "encoder",
        "limit": rows,
        "train_size": train_rows,
    }
    with library_call():
        from benchmarks.speed import encoders

        print_table(encoders.HEADER, encoders.encoder_race(resolve(Request.of(**flags)), batch_sizes, repeats))


def main(work: str, **options: Any) -> None:
    if work == "shape":
        from benchmarks.speed import shape

        print_table(shape.HEADER, shape.shape_race(**options))
    elif work == "scale":
        from benchmarks.speed import scale

        print_table(scale.HEADER, scale.scale_rows(**options))
    elif work == "rows":
        from benchmarks.speed import rows

        print_table(rows.HEADER, rows.row_counts(**options))
    elif work == "encoder":
        against_sentence_transformers(**options)
    elif work == "photos":
        from benchmarks.config import Request, resolve
        from benchmarks.libraries import library_call
        from benchmarks.speed import photos

        count = options.pop("rows")
        with library_call():
            print_table(photos.HEADER, photos.photo_race(resolve(Request.of(**{"task": "rerank", **options})), count))
    else:
        against_peer(work, **options)


WORKS = {
    "evaluate": ("beside lm-eval and OpenVINO GenAI", (*RACE_FLAGS, "--openvino")),
    "train": ("beside TRL", RACE_FLAGS),
    "encoder": ("beside sentence-transformers", ("--rows", "--train-rows", "--batch-sizes", "--repeats", *RUN_FLAGS)),
    "rows": ("linear and boosted on a large table, and on a tenth of it", ("--table-rows", "--methods")),
    "photos": ("summaries, beside a plain generate loop", ("--rows", *RUN_FLAGS)),
    "shape": (
        "Llama-2-7B's shape, beside plain transformers",
        ("--rows", "--layers", "--batch-size", "--repeats", "--dtype"),
    ),
    "scale": ("start-up, and files of the official sizes", ("folder", "--share")),
}

if __name__ == "__main__":
    parser = ArgumentParser("python -m benchmarks.speed", description=speed.__doc__)
    works = parser.add_subparsers(dest="work", required=True)
    for name, (summary, flags) in WORKS.items():
        command = works.add_parser(name, help=summary, argument_default=SUPPRESS)
        for flag in flags:
            command.add_argument(flag, **(ARGUMENTS | OWN_FLAGS)[flag])
    as_program()
    raise SystemExit(reported(main, vars(parser.parse_args())))
