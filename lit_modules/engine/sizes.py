"""Rounded lengths, and pack and batch sizes for the memory that a GPU has left once the model is loaded."""

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from lit_modules.settings import EngineSettings

ALIGN = 16
"""Lengths are rounded up to this, since each new matrix shape costs a kernel set-up."""
LARGEST_PACK = 8192
MAX_ROWS = 512
SHARE = 0.4
"""Of the free memory, for activations and again for the generation cache."""


class Sizes(Protocol):
    """What the engine reads of `EngineSettings`. It thus runs where only torch and transformers are installed."""

    @property
    def pack_tokens(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def cache_mb(self) -> int: ...
    @property
    def drafts(self) -> bool: ...


def aligned(length: int, step: int = ALIGN) -> int:
    return -(-length // step) * step


def _rounded_down(count: float) -> int:
    """To a power of two, so that small changes in free memory change nothing."""
    return 1 << max(0, int(count).bit_length() - 1)


def activation_bytes(config: Any, weight_bytes: int) -> int:
    """An estimate of what training keeps for each token."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    return (config.num_hidden_layers * (20 * config.hidden_size + 5 * inner) + 2 * config.vocab_size) * weight_bytes


def sizes_for(free: int, token_bytes: int) -> dict[str, int]:
    return {
        "pack_tokens": min(LARGEST_PACK, _rounded_down(SHARE * free / token_bytes)),
        "rows": MAX_ROWS,
        "cache_mb": _rounded_down(SHARE * free / 2**20),
    }


def fitted(engine: "EngineSettings", free: int, token_bytes: int, longest: int) -> tuple["EngineSettings", bool]:
    """Sizes left at their defaults follow `free`. Also says whether a sequence of `longest` needs checkpointing."""
    defaults = type(engine)()
    chosen = sizes_for(free, token_bytes)
    changes = {key: value for key, value in chosen.items() if getattr(engine, key) == getattr(defaults, key)}
    return engine.model_copy(update=changes), longest > 2 * SHARE * free / token_bytes
