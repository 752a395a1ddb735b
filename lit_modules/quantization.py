"""Importing bitsandbytes without a download."""

import importlib
import logging
import sys
from functools import cache
from typing import Any


@cache
def bitsandbytes() -> Any:
    """On some CPUs its import fetches a 4-bit kernel from the hub, if it finds `kernels`. We use none."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
