"""Lightning's Trainer, set up to leave the model's precision alone and to write nothing of its own."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Callback, Trainer

from lit_modules.hardware import device_of
from lit_modules.settings import SystemSettings


@contextmanager
def trainer_for(settings: SystemSettings, callback: Callback, **options: Any) -> Iterator[Trainer]:
    on_interrupt = signal.getsignal(signal.SIGINT)
    trainer = Trainer(
        accelerator=device_of(settings).type,
        devices=1,
        precision="32-true",  # Systems cast for themselves: `bf16-true` would round rotary tables and LoRA weights.
        inference_mode=False,  # An 8-bit layer keeps tensors from validation for training.
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )
    try:
        yield trainer
    except SystemExit as error:  # Lightning answers Ctrl-C and SIGTERM by exiting, even from a notebook.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from error
