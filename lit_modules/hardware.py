"""The device and the precision that `auto` stands for."""

import torch

from datamodules.errors import UserError
from lit_modules.settings import SystemSettings


def device_of(settings: SystemSettings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError("PyTorch sees no GPU. Install a CUDA build of torch, or use --set device=cpu.")
    if settings.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def dtype_of(settings: SystemSettings) -> str:
    """bfloat16 only where the hardware computes in it, since emulation is slower than float32."""
    if settings.dtype != "auto":
        return settings.dtype
    if device_of(settings).type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bfloat16" if native else "float32"


def mixed_precision(settings: SystemSettings) -> torch.autocast:
    """Lets float32 weights that are being trained work beside bfloat16 activations."""
    return torch.autocast(device_of(settings).type, torch.bfloat16, enabled=dtype_of(settings) == "bfloat16")
