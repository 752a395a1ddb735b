"""Layers of settings: reading them from files and flags, merging them and checking their keys."""

import json
from collections.abc import Iterator, Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from datamodules.errors import UserError, unknown

Layer = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)
MAX_BYTES = 2**20
MAX_VALUES = 100_000
DEEPEST = 20


def read_yaml(path: Path) -> Layer:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than 1 MB, the limit for settings. Check that it is the right file.")
        content = yaml.load(path.read_bytes(), _Loader) or {}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise UserError(f"{path}{place} is not valid YAML in UTF-8: {cause}. Mend it.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`.")
    for count, depth in enumerate(_depths(content)):  # Aliases can make a short file endless.
        if count > MAX_VALUES or depth > DEEPEST:
            raise UserError(f"{path} holds more than {MAX_VALUES:,} values or {DEEPEST} levels. Simplify it.")
    return content


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would silently keep the last of two equal keys."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _depths(value: Any, depth: int = 0) -> Iterator[int]:
    yield depth
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _depths(child, depth + 1)


@cache
def built_in() -> Layer:
    here = Path(__file__).parent
    # The wheel holds the file inside this package, and a checkout beside it.
    return read_yaml(next(path for path in (here / "tasks.yaml", here.parent / "tasks.yaml") if path.exists()))


def merged(*layers: Mapping[str, Any]) -> Layer:
    """Maps merge, and everything else replaces."""
    result: Layer = {}
    for key, value in (pair for layer in layers for pair in layer.items()):
        below = result.get(key)
        result[key] = merged(below if isinstance(below, dict) else {}, value) if isinstance(value, dict) else value
    return result


def nested(dotted: Mapping[str, Any]) -> Layer:
    """`{"lora.rank": 8}` as `{"lora": {"rank": 8}}`."""
    return merged(
        *(
            reduce(lambda inner, key: {key: inner}, reversed(str(name).split(".")), value)
            for name, value in dotted.items()
        )
    )


def flattened(layer: Mapping[str, Any], prefix: str = "") -> Layer:
    result: Layer = {}
    for key, value in layer.items():
        result |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return result


def assignment(text: str) -> Layer:
    """The layer for one `--set key=value`."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UserError(f"--set takes key=value, and '{text}' has no '='.")
    try:
        return nested({key: yaml.safe_load(value) if value.startswith(("[", "{")) else json.loads(value)})
    except (ValueError, yaml.YAMLError, RecursionError):
        return nested({key: value})


def validated(model: type[Model], values: Any, where: str = "") -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    problem = next((problem for problem in problems if problem["type"] == "extra_forbidden"), problems[0])
    # A union's location ends in the name of the type that was tried.
    path = [
        str(key)
        for key in problem["loc"]
        if not str(key).startswith(("constrained-", "literal[", "list[", "function-"))
    ]
    if problem["type"] == "extra_forbidden":
        prefix = "".join(f"{key}." for key in path[:-1])
        raise unknown(
            "setting", where + prefix + path[-1], (where + prefix + key for key in _keys_at(model, path[:-1]))
        )
    message = problem["msg"].removeprefix("Value error, ")
    raise UserError(f"The setting '{where}{'.'.join(path)}' is wrong: {message[0].lower()}{message[1:]}.")


def _keys_at(kind: Any, path: list[str]) -> list[str]:
    for key in path:
        kind = kind.model_fields[key].annotation if hasattr(kind, "model_fields") else get_args(kind)[-1]
    return list(kind.model_fields)
