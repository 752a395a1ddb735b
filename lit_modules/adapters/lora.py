"""Putting a LoRA adapter on a model with PEFT, and folding it into the weights."""

from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from datamodules.errors import UserError, first_line
from lit_modules.adapters.factors import PREFIX, read_adapter
from lit_modules.quantization import prepare_for_peft
from lit_modules.settings import LoraSettings

MAMBA_MODELS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""Their kernels read the weight of `out_proj` directly, so PEFT refuses to adapt it."""


def _attach(model: Any, config: Any, cure: str) -> Any:
    prepare_for_peft()
    from peft import get_peft_model

    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"LoRA does not fit the model: {first_line(error)} {cure}") from error


def _unadaptable(model: Any) -> list[str]:
    """Layers that `all-linear` must leave out. Some routers are linear layers that return more than their product."""
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    routers = [name for name, module in linear.items() if type(module).__name__.endswith("Router")]
    return [*routers, "out_proj"] if model.config.model_type in MAMBA_MODELS else routers


def new_lora(model: Any, settings: LoraSettings) -> Any:
    from peft import LoraConfig
    from peft.tuners.lora.layer import LoraLayer, ParamWrapper

    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=settings.targets,
        exclude_modules=(_unadaptable(model) or None) if settings.targets == "all-linear" else None,
        task_type="CAUSAL_LM",
    )
    adapted = _attach(model, config, "Mend lora.targets.")
    # PEFT refuses any dropout once fused experts are adapted, although the other layers can have it.
    for layer in list(model.modules()) if settings.dropout else ():
        if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
            layer.lora_dropout["default"] = nn.Dropout(settings.dropout)
    if not adapted.active_peft_config.target_parameters:
        adapted.active_peft_config.lora_dropout = settings.dropout
    return adapted


def stored_lora(model: Any, folder: Path) -> Any:
    from peft import set_peft_model_state_dict

    config, weights = read_adapter(folder)
    cure = f"The adapter in {folder} was made for another model. Pass its own base to --model."
    _resize_vocabulary(model, weights, folder)
    adapted = _attach(model, config, cure)
    try:
        report = set_peft_model_state_dict(adapted, weights)
    except KeyError as error:
        raise UserError(f"The weight {error.args[0]} does not fit. {cure}") from error
    except RuntimeError as error:
        _, mismatch, rest = str(error).partition("size mismatch for ")
        if not mismatch:
            raise
        raise UserError(f"The weight {rest.partition(':')[0]} does not fit. {cure}") from error
    missing = [name for name in report.missing_keys if ".lora_" in name]
    # PEFT saves a resized embedding under its wrapper's name as well, and never reads that copy.
    unexpected = [name for name in report.unexpected_keys if ".modules_to_save.weight" not in name]
    if strays := missing or unexpected:
        raise UserError(f"The weight {strays[0]} does not fit. {cure}")
    return adapted


def _resize_vocabulary(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """An adapter that was trained with added tokens holds the whole embedding and head."""
    names = {module: name for name, module in model.named_modules()}
    rows = []
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        keys = (f"{PREFIX}{names.get(module)}.{end}weight" for end in ("", "base_layer.", "token_adapter.base_layer."))
        rows.append(next((len(weights[key]) for key in keys if key in weights), None))
    if set(rows) <= {None, len(model.get_input_embeddings().weight)}:
        return
    if rows[0] != rows[1]:
        raise UserError(
            f"The adapter in {folder} has another vocabulary than its base, but lacks the embedding or the head. "
            "Save it with save_embedding_layers=True."
        )
    model.resize_token_embeddings(rows[0], mean_resizing=False)


def merge_lora(adapted: Any, model: Any) -> None:
    """A weight that two layers share is copied first, since the update belongs to one of them."""
    from peft.tuners.lora import LoraLayer

    uses = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    for layer in (module.get_base_layer() for module in model.modules() if isinstance(module, LoraLayer)):
        if uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    adapted.merge_and_unload()
    if model.get_input_embeddings().weight is not getattr(model.get_output_embeddings(), "weight", None):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False  # Else loading an export would tie them again.
