"""The settings of the methods. Each method has the class of its kind, and they hold for every task of a run."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from datamodules.errors import unknown
from datamodules.section import Section, Use
from datamodules.settings import TaskSettings

Fraction = Annotated[float, Field(ge=0, lt=1)]
Stage = Literal["text", "fusion", "joint"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
"""It is safe as a part of a folder's name."""
TRAINING = Use.WEIGHTS | Use.TRAINING
STRUCTURE = Use.WEIGHTS | Use.STORED
"""It shapes the trained model, so that evaluation needs it too."""


class SystemSettings(Section):
    """Every method has these."""

    kind: ClassVar[str] = "other"
    """The kind of model. Only `causal` ones are plain adapters, which can be merged or replaced by a server."""
    writes: ClassVar[bool] = True
    """Whether the method's model generates text."""
    needs_model: ClassVar[bool] = True
    """A run's settings take this from the method's class."""

    method: Annotated[Name, Use.SAMPLES]
    module: Annotated[str, Use.WEIGHTS]
    """The LightningModule, as `module:Class`."""
    learns: Annotated[bool, Use.SAMPLES] = False
    """Its class says so, unless a config switches training off."""
    model: Annotated[str | None, Use.INPUT | Use.MODEL] = None
    revision: Annotated[str | None, Use.INPUT | Use.MODEL] = None
    adapter: Annotated[str | None, Use.INPUT] = None
    max_length: Annotated[PositiveInt, STRUCTURE | Use.MODEL] = 1024
    device: Annotated[Literal["auto", "cpu", "cuda"], Use.SAMPLES | Use.MODEL | Use.TRAINING] = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Use.WEIGHTS | Use.MODEL | Use.TRAINING] = "auto"
    seed: Annotated[Seed, Use.WEIGHTS] = 0
    split_seed: Annotated[Seed, Use.INPUT] = 0
    devices: Annotated[int, Field(ge=1, le=64), Use.NOTHING] = 1
    """The processes on each node."""
    num_nodes: Annotated[PositiveInt, Use.NOTHING] = 1
    strategy: Annotated[Literal["auto", "ddp", "fsdp"], Use.NOTHING] = "auto"

    @property
    def trains(self) -> bool:
        return self.learns and not self.adapter

    @property
    def served(self) -> bool:
        """Whether a server answers in place of a local model."""
        return bool(getattr(self, "api", None))

    def conditions(self, tasks: Iterable[TaskSettings]) -> Use:
        """Gives the conditions that hold, of those on which a setting's use depends."""
        tasks = list(tasks)
        holds = {
            Use.TRAINING: self.trains,
            Use.MODEL: self.needs_model,
            Use.WRITING: self.needs_model and self.writes,
            Use.ITEMS: any(task.has_items for task in tasks),
            Use.SHOTS: any(task.shots and not task.has_items for task in tasks),
            Use.THRESHOLD: any(task.format.positive for task in tasks),
        }
        return Use(sum(condition.value for condition in holds if holds[condition]))


class FloorSettings(SystemSettings):
    kind = "floors"


class PredictionSettings(SystemSettings):
    predictions: Annotated[str | None, Use.INPUT] = None


class SearchSettings(Section):
    """Every combination is trained, and the best on validation is tested."""

    learning_rate: list[PositiveFloat] = []
    weight_decay: list[NonNegativeFloat] = []


class TrainingSettings(SystemSettings):
    """A method that is trained by gradient steps has these."""

    epochs: Annotated[PositiveInt, TRAINING] = 2
    batch_size: Annotated[PositiveInt, TRAINING] = 8
    learning_rate: Annotated[PositiveFloat, TRAINING] = 1e-3
    schedule: Annotated[Literal["cosine", "linear", "constant"], TRAINING] = "cosine"
    warmup: Annotated[Fraction, TRAINING] = 0.03
    optimizer: Annotated[Literal["adamw", "adam", "paged_adamw_8bit"], TRAINING] = "adamw"
    weight_decay: Annotated[NonNegativeFloat, TRAINING] = 0.0
    max_grad_norm: Annotated[PositiveFloat, TRAINING] = 1.0
    keep_epoch: Annotated[Literal["last", "best"], TRAINING] = "last"
    patience: Annotated[PositiveInt | None, TRAINING] = None
    """Training stops after this many epochs without a better validation score."""
    search: Annotated[SearchSettings, Use.INPUT | Use.TRAINING] = SearchSettings()

    @property
    def keeps_best(self) -> bool:
        return self.keep_epoch == "best" or self.patience is not None


class EngineSettings(Section):
    pack_tokens: PositiveInt = 768
    """Tokens per forward pass, unless one example needs more."""
    rows: PositiveInt = 192
    """The most rows that generate at once."""
    cache_mb: PositiveInt = 1024
    """The most memory for their keys and values."""
    drafts: bool = True


class FineTunedSettings(TrainingSettings):
    engine: Annotated[EngineSettings, Use.SAMPLES] = EngineSettings()


class ClassifierSettings(FineTunedSettings):
    writes = False


class LoraSettings(Section):
    rank: PositiveInt = 16
    alpha: PositiveInt = 16
    dropout: Fraction = 0.0
    targets: Literal["all-linear"] | list[str] = "all-linear"


class Endpoint(Section):
    url: str
    model: str | None = None
    key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "OPENAI_API_KEY"
    params: dict[str, Any] = {}
    """These are added to each request. A null removes one of ours."""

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


class SummarySettings(Section):
    model: str | None = None
    api: str | None = None
    question: str = "What's in this image?"
    title_question: str = "Title: {title}\nWhat information can you get from the title?"
    max_new_tokens: PositiveInt = 128


class LanguageModelSettings(TrainingSettings):
    kind = "causal"

    load_in_8bit: Annotated[bool, STRUCTURE] = False
    lora: Annotated[LoraSettings, TRAINING] = LoraSettings()
    gradient_checkpointing: Annotated[bool, Use.NOTHING | Use.TRAINING] = False
    engine: Annotated[EngineSettings, Use.SAMPLES] = EngineSettings()
    constrained: Annotated[bool, Use.SAMPLES] = True
    """Whether constrained decoding is run beside free decoding."""
    summaries: Annotated[SummarySettings, Use.INPUT | Use.STORED | Use.ITEMS] = SummarySettings()
    split_photos: Annotated[bool, Use.INPUT | Use.STORED | Use.ITEMS] = False
    api: Annotated[str | None, Use.NOTHING] = None
    """A URL, or a name from `endpoints`. The URL and the parameters that it stands for affect the samples."""
    endpoints: Annotated[dict[str, Endpoint], Use.NOTHING] = {}
    requests: Annotated[RequestSettings, Use.NOTHING] = RequestSettings()

    @property
    def endpoint(self) -> Endpoint:
        return self.endpoints.get(self.api or "") or Endpoint(url=self.api or "")

    def values_for(self, use: Use, *conditions: Use) -> dict[str, Any]:
        values = super().values_for(use, *conditions)
        if self.api and use & Use.SAMPLES:
            values["api"] = self.endpoint.model_dump(include={"url", "params"})
        return values


class GraphSettings(Section):
    """These say how LightGCN is trained."""

    epochs: PositiveInt = 60
    patience: PositiveInt = 5
    learning_rate: PositiveFloat = 1e-2
    batch_size: PositiveInt = 2048
    most_steps: PositiveInt | None = 8
    """The steps in an epoch. Each passes over the whole graph, so on a large one the batches grow instead."""


class FeatureSettings(Section):
    image_encoder: str = "facebook/dinov2-small"
    audio_encoder: str = "laion/clap-htsat-unfused"
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    supplied: bool = True
    """Whether to use a folder's own media and user-item tensors."""
    owners: bool = False
    """Whether to use user-item vectors even if the users' items give the test bundles away."""
    graph: GraphSettings = GraphSettings()


class ItemVectorSettings(SystemSettings):
    """A method that reads items' vectors has these."""

    features: Annotated[FeatureSettings, STRUCTURE] = FeatureSettings()
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Use.WEIGHTS] = "auto"


class FusionSettings(Section):
    modalities: Annotated[list[Literal["text", "media", "ui", "bi"]], Field(min_length=1)] = [
        "text",
        "media",
        "ui",
        "bi",
    ]
    tokens: Literal["fused", "prompt"] = "fused"
    """There is one token per item, or one per modality after its name."""
    separator: Literal["none", "text", "soft"] = "soft"
    affinity: bool = False
    epochs: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    examples: PositiveInt | None = None
    """How many of the training questions the second stage learns from."""


class HybridSettings(LanguageModelSettings, ItemVectorSettings):
    kind = "fused"

    stages: Annotated[list[Stage], STRUCTURE | Use.FIXED] = ["text", "fusion"]
    fusion: Annotated[FusionSettings, STRUCTURE | Use.FIXED] = FusionSettings()
    curriculum: Annotated[Fraction, TRAINING] = 0.0
    """Over this share of the first stage's steps, a question grows from two candidates to all of them."""

    @field_validator("stages")
    @classmethod
    def _is_a_schedule(cls, stages: list[Stage]) -> list[Stage]:
        if len(stages) != 1 and stages != ["text", "fusion"]:
            raise ValueError("it must be [text, fusion], [text], [fusion] or [joint]")
        return stages


class BundlerSettings(Section):
    """These are CLHE's two contrastive losses, and MultiVAE's hidden layer."""

    item_view: Literal["noise", "dropout"] = "noise"
    item_weight: NonNegativeFloat = 2.0
    item_temperature: PositiveFloat = 0.5
    kept_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    bundle_weight: NonNegativeFloat = 0.5
    bundle_temperature: PositiveFloat = 0.01
    hidden: PositiveInt = 128


class BundleModelSettings(ItemVectorSettings, TrainingSettings):
    bundler: Annotated[BundlerSettings, STRUCTURE] = BundlerSettings()


MERGE_METHODS = ("mean", "factor-mean", "svd", "ties", "dare", "tuned")


def check_merge_method(method: str) -> None:
    if method not in MERGE_METHODS:
        raise unknown("merge method", method, MERGE_METHODS)


class MergeSettings(Section):
    weights: list[float] | None = None
    """There is one per adapter. By default they are equal and sum to 1."""
    rank: PositiveInt | None = None
    """The rank after SVD. By default, the largest of the adapters' for `svd`, else the sum of them."""
    density: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of each update that TIES and DARE keep."""
    examples: PositiveInt = 128
    """For `tuned`: validation examples per task."""
    shrinkage: Annotated[float, Field(gt=0, le=1)] = 0.003
    """For `tuned`: how far its least squares ignore the correlations between a layer's inputs."""
    epochs: PositiveInt = 1
    learning_rate: PositiveFloat = 0.06
