"""A full disk and a lack of memory, told plainly whichever library met them."""

from collections.abc import Iterator
from contextlib import contextmanager

from datamodules.errors import UserError

DISK_SIGNS = ("No space left on device", "Disk quota exceeded", "File too large")
MEMORY_SIGNS = ("out of memory", "can't allocate memory", "Cannot allocate memory", "bad_alloc", "Unable to allocate")
MEMORY_CURE = (
    "Lower engine.pack_tokens (for training and reading prompts) or engine.cache_mb (for generating), "
    "or set gradient_checkpointing or load_in_8bit."
)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Our own messages may quote a user's text, which is no sign of anything.
        for cause in (link for link in _with_causes(error) if not isinstance(link, UserError)):
            if sign := next((sign for sign in DISK_SIGNS if sign in str(cause)), None):
                raise UserError(
                    f"A file cannot be written: {sign.lower()}. Free some space here, in the cache (AISLEBENCH_CACHE) "
                    "or in TMPDIR. The same command then goes on."
                ) from error
            if isinstance(cause, MemoryError) or any(sign in str(cause) for sign in MEMORY_SIGNS):
                raise UserError(f"The run is out of memory. {MEMORY_CURE}") from error
        raise
