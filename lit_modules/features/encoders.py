"""Frozen pretrained encoders of photos, sounds and titles. An unusable file gives zeros."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.files.media import open_photo
from lit_modules.engine.kernels import without_cudnn_attention
from lit_modules.hardware import device_of, dtype_of
from lit_modules.pretrained import Pretrained
from lit_modules.settings import SystemSettings

BATCH = 16
MAX_WINDOWS = 6
"""Of ten seconds each, from the start of a sound."""


def _load(pretrained: Pretrained, settings: SystemSettings) -> tuple[Any, set[str]]:
    from transformers import AutoModel

    options = {"dtype": getattr(torch, dtype_of(settings)), "device_map": {"": device_of(settings)}}
    model, report = pretrained.load(AutoModel, output_loading_info=True, **options)
    return model, set(report["missing_keys"])


def _vector(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output.pooler_output


@torch.no_grad()
@without_cudnn_attention()
def _encoded(sources: Sequence[Any], read: Callable[[Any], Any], encode: Callable[[list[Any]], Tensor]) -> Tensor:
    vectors = torch.zeros(len(sources), 0)
    with ThreadPoolExecutor(4) as pool:
        for start in range(0, len(sources), BATCH):
            opened = dict(enumerate(pool.map(read, sources[start : start + BATCH]), start))
            if usable := {row: content for row, content in opened.items() if content is not None}:
                encoded = encode(list(usable.values())).float().cpu()
                vectors = vectors if vectors.shape[1] else torch.zeros(len(sources), encoded.shape[1])
                vectors[list(usable)] = encoded
    return vectors


def photo_vectors(pretrained: Pretrained, settings: SystemSettings, paths: Sequence[Path]) -> Tensor:
    from transformers import AutoConfig
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = pretrained.load(AutoImageProcessor)
    is_blip = pretrained.load(AutoConfig).model_type == "blip-2"
    model, missing = _load(pretrained, settings)

    def encode(photos: list[Any]) -> Tensor:
        inputs = processor(images=photos, return_tensors="pt").to(model.device, model.dtype)
        if is_blip:
            queries = model.get_qformer_features(inputs["pixel_values"])
            return getattr(queries, "last_hidden_state", queries).mean(1)
        if hasattr(model, "get_image_features"):
            return _vector(model.get_image_features(**inputs))
        output = model(**inputs)
        if getattr(output, "pooler_output", None) is not None and not missing:  # A missing pooler would be random.
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        return states.mean(1) if states.ndim == 3 else states.mean((2, 3))

    return _encoded(paths, open_photo, encode)


def sound_vectors(pretrained: Pretrained, settings: SystemSettings, paths: Sequence[Path]) -> Tensor:
    import soundfile
    from scipy.signal import resample_poly
    from transformers import AutoFeatureExtractor

    extractor = pretrained.load(AutoFeatureExtractor)
    model, _ = _load(pretrained, settings)
    rate = extractor.sampling_rate
    window = extractor.nb_max_samples

    def windows(path: Path) -> list[np.ndarray] | None:
        """Fixed windows, since the extractor would crop a longer sound at random."""
        try:
            with soundfile.SoundFile(path) as file:
                mono = file.read(MAX_WINDOWS * window * file.samplerate // rate, always_2d=True).mean(1)
                sound = resample_poly(mono, rate, file.samplerate) if len(mono) else mono
        except soundfile.SoundFileError:
            return None
        return [
            sound[start : start + window] for start in range(0, max(len(sound) - window // 2, bool(len(sound))), window)
        ] or None

    def encode(sounds: list[list[np.ndarray]]) -> Tensor:
        inputs = (
            extractor(sound, sampling_rate=rate, return_tensors="pt").to(model.device, model.dtype) for sound in sounds
        )
        return torch.stack([_vector(model.get_audio_features(**clip)).mean(0) for clip in inputs])

    return _encoded(paths, windows, encode)


def title_vectors(pretrained: Pretrained, settings: SystemSettings, titles: Sequence[str]) -> Tensor:
    tokenizer = pretrained.tokenizer(split_special_tokens=True)
    model, _ = _load(pretrained, settings)

    def encode(texts: list[str]) -> Tensor:
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt").to(model.device)
        real = inputs["attention_mask"][..., None]
        return (model(**inputs).last_hidden_state.float() * real).sum(1) / real.sum(1)

    order = np.argsort([len(title) for title in titles], kind="stable")
    return _encoded([titles[row] for row in order], str, encode)[np.argsort(order)]
