"""The settings of a system. They hold for every task of a run."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from datamodules.errors import unknown
from datamodules.settings import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]
Stage = Literal["text", "fusion", "joint"]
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


class GraphSettings(Section):
    """LightGCN's training."""

    epochs: PositiveInt = 60
    patience: PositiveInt = 5
    learning_rate: PositiveFloat = 1e-2
    batch_size: PositiveInt = 2048
    most_steps: PositiveInt | None = 8
    """Per epoch. Each step passes over the whole graph, so on a large one the batches grow instead."""


class FeatureSettings(Section):
    image_encoder: str = "facebook/dinov2-small"
    audio_encoder: str = "laion/clap-htsat-unfused"
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    supplied: bool = True
    """Whether to use a folder's own media and user-item tensors."""
    graph: GraphSettings = GraphSettings()


class FusionSettings(Section):
    modalities: Annotated[list[Literal["text", "media", "ui", "bi"]], Field(min_length=1)] = [
        "text",
        "media",
        "ui",
        "bi",
    ]
    tokens: Literal["fused", "prompt"] = "fused"
    """One token per item, or one per modality after its name."""
    separator: Literal["none", "text", "soft"] = "soft"
    affinity: bool = False
    epochs: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    examples: PositiveInt | None = None
    """How many of the training questions the second stage learns from."""


class BundlerSettings(Section):
    """CLHE's two contrastive losses, and MultiVAE's hidden layer."""

    item_view: Literal["noise", "dropout"] = "noise"
    item_weight: NonNegativeFloat = 2.0
    item_temperature: PositiveFloat = 0.5
    kept_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    bundle_weight: NonNegativeFloat = 0.5
    bundle_temperature: PositiveFloat = 0.01
    hidden: PositiveInt = 128


class SearchSettings(Section):
    """Every combination is trained, and the best on validation is tested."""

    learning_rate: list[PositiveFloat] = []
    weight_decay: list[NonNegativeFloat] = []


class SummarySettings(Section):
    model: str | None = None
    api: str | None = None
    question: str = "What's in this image?"
    title_question: str = "Title: {title}\nWhat information can you get from the title?"
    max_new_tokens: PositiveInt = 128


class SystemSettings(Section):
    method: str
    module: str
    """The LightningModule, as `module:Class`."""
    learns: bool = False
    only_for: str | None = None
    """The one kind of answer that a method's prompt suits."""
    model: str | None = None
    revision: str | None = None
    adapter: str | None = None
    predictions: str | None = None
    devices: Annotated[int, Field(ge=1, le=64)] = 1
    """Per node."""
    num_nodes: PositiveInt = 1
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"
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
    optimizer: Literal["adamw", "adam", "paged_adamw_8bit"] = "adamw"
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    gradient_checkpointing: bool = False
    lora: LoraSettings = LoraSettings()
    engine: EngineSettings = EngineSettings()
    merging: MergeSettings = MergeSettings()
    keep_epoch: Literal["last", "best"] = "last"
    patience: PositiveInt | None = None
    """Stop after this many epochs without a better validation score."""
    search: SearchSettings = SearchSettings()

    stages: list[Stage] = ["text", "fusion"]
    fusion: FusionSettings = FusionSettings()
    features: FeatureSettings = FeatureSettings()
    bundler: BundlerSettings = BundlerSettings()
    summaries: SummarySettings = SummarySettings()
    split_photos: bool = False
    constrained: bool = True
    """Whether constrained decoding is run beside free decoding."""

    api: str | None = None
    """A URL, or a name from `endpoints`."""
    endpoints: dict[str, Endpoint] = {}
    requests: RequestSettings = RequestSettings()

    hashed_when_set = (
        *("predictions", "constrained", "only_for"),
        *("keep_epoch", "patience", "search", "stages", "fusion", "features", "bundler", "summaries", "split_photos"),
    )

    @field_validator("stages")
    @classmethod
    def _is_a_schedule(cls, stages: list[Stage]) -> list[Stage]:
        if len(stages) != 1 and stages != ["text", "fusion"]:
            raise ValueError("it must be [text, fusion], [text], [fusion] or [joint]")
        return stages

    @property
    def trains(self) -> bool:
        return self.learns and not self.adapter

    @property
    def keeps_best(self) -> bool:
        return self.keep_epoch == "best" or self.patience is not None

    @property
    def endpoint(self) -> Endpoint:
        return self.endpoints.get(self.api or "") or Endpoint(url=self.api or "")


TRAINING_KEYS = {
    *("module", "dtype", "load_in_8bit", "max_length", "seed", "epochs", "batch_size", "learning_rate"),
    *("schedule", "warmup", "optimizer", "weight_decay", "max_grad_norm", "lora", "keep_epoch", "patience"),
}
"""With the base model, the examples and the prompts, these determine a checkpoint."""
