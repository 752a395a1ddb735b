"""The records of a run: what a system answered, and how that scored."""

from typing import Any, NotRequired, TypedDict

from datamodules.examples import Fields


class Sample(TypedDict):
    """A line of `samples.jsonl`."""

    task: str
    system: str
    decoding: str | None
    id: str
    group: str
    inputs: Fields
    prediction: Any
    valid: bool
    prompt: str | None
    output: str | None
    scores: dict[str, float] | None
    prompt_tokens: int
    output_tokens: int
    prompt_cut: bool
    hit_limit: bool
    blocked: NotRequired[bool]
    score: NotRequired[float | None]
    target: Any


class Estimate(TypedDict):
    """A value with the ends of its 95% interval."""

    value: float
    low: float
    high: float


class Result(TypedDict):
    """One system's scores on one task under one decoding, as `results.json` holds them."""

    task: str
    data: str
    system: str
    decoding: str | None
    floor: bool
    checkpoint: str | None
    n: int
    groups: int
    metrics: dict[str, Estimate]
    prompts_cut: int
    outputs_at_limit: int
    blocked: NotRequired[int]
    by_class: NotRequired[dict[str, dict[str, float]]]
    confusion: NotRequired[list[list[int]]]
    confused: NotRequired[list[tuple[str, str | None, int]]]
    threshold: NotRequired[float]
    invented_values: NotRequired[int]
    cost: dict[str, float]
