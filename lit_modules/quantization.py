"""8-bit weights, with bitsandbytes imported without a download and without the compiler."""

import importlib
import logging
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from datamodules.environment import variables_set


@cache
def bitsandbytes() -> Any:
    """On some CPUs its import fetches a 4-bit kernel from the hub, if it finds `kernels`. We use none."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels = modules.get("kernels")
    modules["kernels"] = None
    try:
        # It would load torch's compiler, which takes over a second, to wrap a few fallbacks that work as they are.
        with variables_set({"TORCHDYNAMO_DISABLE": "1"}):
            return importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels


def prepare_for_peft() -> None:
    """PEFT imports bitsandbytes whenever it is installed, so it is first imported our way."""
    if find_spec("bitsandbytes"):
        bitsandbytes()


def eight_bit_config(model_config: Any) -> Any:
    from transformers import BitsAndBytesConfig

    bitsandbytes()
    # A Mamba layer multiplies by the weight of its time step directly, which 8 bits rule out.
    has_time_step = any(hasattr(model_config, name) for name in ("time_step_rank", "mamba_dt_rank"))
    return BitsAndBytesConfig(
        load_in_8bit=True, llm_int8_skip_modules=["lm_head", "dt_proj"] if has_time_step else None
    )
