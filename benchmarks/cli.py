"""The `lightning` program: a table from each command to its function in `benchmarks.commands`."""

import os
import sys
import traceback
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.console import printable
from benchmarks.failures import explained
from benchmarks.libraries import as_program, is_debugging
from datamodules.errors import UserError

ARGUMENTS: dict[str, dict[str, Any]] = {
    "name": {"help": "a study from `lightning tasks`, or `all`, `bundle-all` or `rerank-all`"},
    "runs": {"nargs": "+", "metavar": "RUN", "help": "run folders, or a study's folder"},
    "folder": {"metavar": "RUN", "help": "a run folder"},
    "adapters": {"nargs": "+", "metavar": "ADAPTER", "help": "checkpoints or PEFT folders"},
    "--task": {"metavar": "T[,T...]", "help": "several tasks train one adapter on their mix"},
    "--method": {"metavar": "M", "help": "a method from `lightning tasks` (default: the task's own)"},
    "--profile": {"metavar": "P", "help": "smoke, quick (the default), full or paper"},
    "--model": {"metavar": "NAME|DIR", "help": "a hub name, a folder, or the model's name at --api"},
    "--data": {
        "action": "append",
        "metavar": "demo|official|PATH",
        "help": "a folder or a table; repeat as TASK=PATH for a mix",
    },
    "--photos": {"metavar": "DIR", "help": "the items' photos, so that none is fetched"},
    "--id": {"required": True, "help": "a question's id in the run's samples.jsonl"},
    "--question": {"metavar": "TEXT", "help": "ask this instead of why the item fits"},
    "--predictions": {"metavar": "FILE", "help": "score this table of ids or inputs and `prediction`"},
    "--devices": {"metavar": "N", "help": "GPUs, or CPU processes, on each node"},
    "--num-nodes": {"metavar": "N", "help": "run the same command on each; see docs/devices.md"},
    "--strategy": {"metavar": "S", "help": "ddp (the default) or fsdp"},
    "--input": {"metavar": "FILE", "required": True, "help": "a table without targets"},
    "--adapter": {"metavar": "DIR", "help": "score this checkpoint and train nothing"},
    "--api": {"metavar": "URL", "help": "an OpenAI-compatible server, or a name from `endpoints`"},
    "--train-size": {"metavar": "N", "help": "training examples per task, or `all`"},
    "--limit": {"metavar": "N", "help": "test on a seeded sample of this size, or `all`"},
    "--epochs": {"metavar": "N"},
    "--seed": {"metavar": "N", "help": "moves the training, never the test sample"},
    "--dtype": {"choices": ["float32", "bfloat16"], "help": "default: as the hardware allows"},
    "--wandb": {"metavar": "PROJECT", "help": "send the results to Weights & Biases"},
    "--config": {"metavar": "FILE", "help": "settings in YAML"},
    "--set": {"action": "append", "metavar": "KEY=VALUE", "help": "any setting, such as lora.rank=8"},
    "--dry-run": {"action": "store_true", "help": "check everything, and show the plan and its time"},
    "--out": {"metavar": "DIR", "help": "the folder to write"},
    "--force": {"action": "store_true", "help": "replace a file that this command did not write"},
    "--html": {"metavar": "FILE", "help": "also write a self-contained page"},
    "--budget": {"metavar": "90s|10m|2h", "help": "the most time to take, downloads aside (default: 10m)"},
    "--top": {"type": int, "metavar": "K", "help": "also list the K best labels or items"},
    "--seeds": {"type": int, "metavar": "N", "help": "repeat every run with this many seeds"},
    "--parallel": {"type": int, "metavar": "N", "help": "cells to run side by side (default: one to a GPU)"},
    "--cluster": {"metavar": "ADDRESS", "help": "run the cells on this Ray cluster"},
    "--format": {"choices": ["table", "markdown", "csv", "latex"]},
    "--against": {
        "choices": ["all", "first"],
        "help": "test all pairs (the default), or each against the first",
    },
    "--ratings": {"action": "append", "metavar": "FILE", "help": "choices saved by the report's blind mode"},
    "--judge": {"metavar": "ENDPOINT", "help": "a server that is to say which of two texts is better"},
    "--weights": {"metavar": "W,W...", "help": "one per adapter (default: equal, summing to 1)"},
    "--rank": {"metavar": "N", "help": "reduce the result to this rank by SVD"},
    "--density": {"metavar": "D", "help": "the share that ties and dare keep (default: 0.5)"},
}
DATA = "--task --profile --data --photos --train-size --limit --seed --config --set"
RUN = (
    f"{DATA} --method --model --adapter --api --epochs --dtype --devices --num-nodes --strategy --wandb --dry-run --out"
)
COMMANDS = {
    "choose": (
        "choose",
        "find the system to ship, within a time budget",
        f"{DATA} --budget --predictions --method --model --api --epochs --dtype --devices --wandb --dry-run --out"
        " --html --force",
    ),
    "run benchmark": ("run", "train and score one method", f"{RUN} --predictions --html --force"),
    "run study": (
        "study",
        "run a grid of benchmarks and compare them",
        f"name {RUN} --seeds --parallel --cluster --html --force",
    ),
    "compare": (
        "compare",
        "one table of runs, with paired tests",
        "runs --html --format --against --ratings --judge --model --limit --dry-run --config --set --force",
    ),
    "merge": (
        "merge",
        "merge LoRA adapters into one",
        "adapters --method --out --weights --rank --density --task --data --profile --seed --dtype --config --set"
        " --force",
    ),
    "score": ("score", "score a run's samples again, without a model", "folder --config --set"),
    "predict": (
        "predict",
        "answer a table without targets with a run's system",
        "folder --input --out --task --top --set --force",
    ),
    "export": ("export", "write a run's system as files that need no aislebench", "folder --out --format --force"),
    "explain": ("explain", "ask a run's model why it chose an item", "folder --id --question"),
    "publish": ("publish", "send finished runs to Weights & Biases", "runs --wandb"),
    "tasks": ("tasks", "list tasks, methods, profiles and studies", "--config"),
    "data": ("data", "fetch, check, count and preview a task's data", f"{DATA} --method --out --force"),
}
OVERRIDES: dict[tuple[str, str], dict[str, Any]] = {
    ("merge", "--method"): {"help": "mean (the default), factor-mean, ties, dare, svd or tuned"},
    ("choose", "--method"): {"metavar": "M[,M...]", "help": "race only these, and the floors"},
    ("choose", "--model"): {"metavar": "NAME[,NAME...]", "help": "the language models, or the model's name at --api"},
    ("choose", "--api"): {"metavar": "URL[,URL...]", "help": "also race these servers, or names from `endpoints`"},
    ("choose", "--devices"): {"help": "contenders to run side by side (default: one to a GPU)"},
    ("export", "--format"): {"choices": ["native", "onnx"], "help": "onnx adds an ONNX graph of an encoder"},
    ("choose", "--predictions"): {"help": "your present system's answers to the test rows"},
    ("compare", "--model"): {"metavar": "NAME", "help": "the judge's model"},
    ("compare", "--limit"): {"help": "the examples to judge for each pair (default: 200)"},
    ("compare", "--dry-run"): {"help": "count the judge's requests, and send none"},
    ("merge", "--task"): {"help": "for tuned: the tasks to fit on (default: the adapters')"},
    ("predict", "--out"): {"required": True, "metavar": "FILE", "help": "a .csv, .tsv or .jsonl file to write"},
    ("predict", "--task"): {"metavar": "T", "help": "which of the run's tasks, if it has several"},
    ("data", "--out"): {"help": "write the splits there as CSV, with their ids"},
    ("export", "--out"): {"required": True},
    ("publish", "--wandb"): {"required": True},
}


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="lightning", description="Benchmark language models on e-commerce tasks.")
    groups = {"": top.add_subparsers(required=True, metavar="COMMAND")}
    groups["run"] = (
        groups[""].add_parser("run", help="run a benchmark or a study").add_subparsers(required=True, metavar="WHAT")
    )
    for words, (function, summary, arguments) in COMMANDS.items():
        group, _, word = words.rpartition(" ")
        command = groups[group].add_parser(word, help=summary, description=summary, argument_default=SUPPRESS)
        command.set_defaults(function=function)
        for name in arguments.split():
            command.add_argument(name, **ARGUMENTS[name] | OVERRIDES.get((words, name), {}))
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(parser().parse_args(arguments))
    if arguments is None:
        as_program()
    from benchmarks import commands

    return reported(getattr(commands, options.pop("function")), options)


def reported(command: Callable[..., object], options: dict[str, Any]) -> int:
    """Run a command and give its exit status. A user's mistake gets one message and no traceback."""
    try:
        with explained():
            command(**options)
    except BrokenPipeError:  # As after `| head`. Python would complain again while closing the stream.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except UserError as error:
        if is_debugging():
            traceback.print_exc()
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 2
    except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        print(f"Error: cannot use {error.filename}: {error.strerror}. Choose another path.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    return 0
