"""The settings of a system. They hold for every task of a run."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from datamodules.errors import unknown
from datamodules.settings import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class LoraSettings(Section):
    rank: PositiveInt = 16
    alpha: PositiveInt = 16
    dropout: Fraction = 0.0
    targets: Literal["all-linear"] | list[str] = "all-linear"


class EngineSettings(Section):
    pack_tokens: PositiveInt = 768
    """Tokens per forward pass, unless one example needs more."""
    rows: PositiveInt = 192
    """The most rows that generate at once."""
    cache_mb: PositiveInt = 1024
    """The most memory for their keys and values."""
    drafts: bool = True


MERGE_METHODS = ("mean", "factor-mean", "svd", "ties", "dare", "tuned")


def check_merge_method(method: str) -> None:
    if method not in MERGE_METHODS:
        raise unknown("merge method", method, MERGE_METHODS)


class MergeSettings(Section):
    weights: list[float] | None = None
    """One per adapter. By default they are equal and sum to 1."""
    rank: PositiveInt | None = None
    """The rank after SVD. By default, the largest of the adapters' for `svd`, else the sum of them."""
    density: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of each update that TIES and DARE keep."""
    examples: PositiveInt = 64
    """For `tuned`: validation examples per task."""
    epochs: PositiveInt = 1
    learning_rate: PositiveFloat = 0.1


class Endpoint(Section):
    url: str
    model: str | None = None
    key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "OPENAI_API_KEY"
    params: dict[str, Any] = {}
    """Added to each request. A null removes one of ours."""

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must be a URL such as http://localhost:8000/v1")
        if "@" in parts.netloc or parts.query:
            raise ValueError("a URL is stored with the run, so it may hold no password or query; use key_env")
        return url.rstrip("/")


class RequestSettings(Section):
    concurrency: PositiveInt = 8
    per_minute: PositiveFloat | None = None
    retries: NonNegativeInt = 5
    timeout: PositiveFloat = 120


class SystemSettings(Section):
    method: str
    module: str
    """The LightningModule, as `module:Class`."""
    learns: bool = False
    model: str | None = None
    revision: str | None = None
    adapter: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    load_in_8bit: bool = False
    max_length: PositiveInt = 1024
    seed: Seed = 0
    split_seed: Seed = 0

    epochs: PositiveInt = 2
    batch_size: PositiveInt = 8
    learning_rate: PositiveFloat = 1e-3
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Fraction = 0.03
    optimizer: Literal["adamw", "paged_adamw_8bit"] = "adamw"
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    gradient_checkpointing: bool = False
    lora: LoraSettings = LoraSettings()
    engine: EngineSettings = EngineSettings()
    merging: MergeSettings = MergeSettings()

    api: str | None = None
    """A URL, or a name from `endpoints`."""
    endpoints: dict[str, Endpoint] = {}
    requests: RequestSettings = RequestSettings()

    @property
    def trains(self) -> bool:
        return self.learns and not self.adapter

    @property
    def endpoint(self) -> Endpoint:
        return self.endpoints.get(self.api or "") or Endpoint(url=self.api or "")


TRAINING_KEYS = {
    *("module", "dtype", "load_in_8bit", "max_length", "seed", "epochs", "batch_size", "learning_rate"),
    *("schedule", "warmup", "optimizer", "weight_decay", "max_grad_norm", "lora"),
}
"""With the base model, the examples and the prompts, these determine a checkpoint."""
