"""Loading a model without the kernels that transformers would download from the hub and run."""

from typing import Any

from datamodules.errors import UserError

BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa"),
    "experts_implementation": (None, "auto", "eager", "grouped_mm", "batched_mm"),
}
DEQUANTISED = ("mxfp4", "fp8")
NEED_HUB_KERNELS = ("eetq", "fbgemm_fp8", "metal", "nvfp4")


def without_hub_kernels(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """Options for `from_pretrained`, given the content of the model's config.json."""
    options: dict[str, Any] = {"use_kernels": False}
    parts = [part for part in (config, *config.values()) if isinstance(part, dict)]
    for key, built_in in BUILT_IN.items():
        if any(part.get(spelling) not in built_in for part in parts for spelling in (key, f"_{key}")):
            options[key] = None
    method = quantisation_of(config)
    if method in NEED_HUB_KERNELS:
        raise UserError(
            f"'{name}' is stored in {method}, which runs only with code from the hub. "
            "Pass its unquantised version to --model."
        )
    if method in DEQUANTISED:
        from transformers.quantizers import AutoQuantizationConfig

        stored = config["quantization_config"]
        options["quantization_config"] = AutoQuantizationConfig.from_dict(stored | {"dequantize": True})
    return options


def quantisation_of(config: dict[str, Any]) -> str | None:
    return (config.get("quantization_config") or {}).get("quant_method")
