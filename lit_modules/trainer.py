"""Lightning's Trainer, set up to leave the model's precision alone and to write nothing of its own."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lit_modules import distributed
from lit_modules.engine.kernels import without_cudnn_attention
from lit_modules.hardware import device_of
from lit_modules.settings import SystemSettings


def _placement(settings: SystemSettings, together: bool) -> dict[str, Any]:
    device = device_of(settings)
    if not together:
        return {"devices": [device.index] if device.type == "cuda" else 1, "plugins": [LightningEnvironment()]}
    if settings.strategy == "fsdp":  # Lightning's FSDPStrategy would need a GPU.
        strategy: Any = ModelParallelStrategy(data_parallel_size=distributed.world_size(), tensor_parallel_size=1)
    else:
        strategy = DDPStrategy(broadcast_buffers=False)
    # Lightning reads only this process's entry. Under SLURM the other processes' GPUs may be hidden from it.
    strategy.parallel_devices = [device] * settings.devices
    return {
        "num_nodes": settings.num_nodes,
        "strategy": strategy,
        "plugins": [distributed.environment(settings)],
    }


@contextmanager
def trainer_for(
    settings: SystemSettings, *callbacks: Callback, together: bool = False, logger: Any = False, **options: Any
) -> Iterator[Trainer]:
    """Unless `together`, the process works alone, whatever others there are."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    trainer = Trainer(
        accelerator=device_of(settings).type,
        **_placement(settings, together and distributed.world_size() > 1),
        use_distributed_sampler=False,
        precision="32-true",  # Systems cast for themselves: `bf16-true` would round rotary tables and LoRA weights.
        inference_mode=False,  # An 8-bit layer keeps tensors from validation for training.
        callbacks=list(callbacks),
        logger=logger,
        log_every_n_steps=1,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )
    try:
        with without_cudnn_attention():
            yield trainer
    except SystemExit as error:  # Lightning answers Ctrl-C and SIGTERM by exiting, even from a notebook.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from error
