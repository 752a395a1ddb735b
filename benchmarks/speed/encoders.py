"""`encoder` beside sentence-transformers' CrossEncoder, on the same weights and the same pairs."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax

from benchmarks.console import note
from benchmarks.runs.run import Run
from benchmarks.settings import RunSettings
from benchmarks.speed.ceiling import clock
from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.module import CHUNK_ROWS
from lit_modules.encoders.heads import LabelHead
from lit_modules.encoders.module import Encoder
from lit_modules.hardware import device_of
from lit_modules.trainer import trainer_for

HEADER = ["work", "tool", "setting", "pairs a second", "ours, times as fast", "largest difference in a log-probability"]
OURS = "aislebench"
PEER = "sentence-transformers"


class Entry(NamedTuple):
    tool: str
    setting: str
    prepare: Callable[[], Callable[[], Any]]
    """Loads what the work needs, off the clock, and gives the work."""


class Race:
    def __init__(self, settings: RunSettings, folder: Path) -> None:
        self.run = Run(settings, folder / "unused")
        self.folder = folder
        self.device = device_of(settings)
        self.system = self._loaded()
        self.task = self.system.only_task()
        if not isinstance(self.system.head, LabelHead) or len(self.system.rows.segment_fields) != 2:
            raise UserError(f"A CrossEncoder gives a label to a pair of texts, and {self.task.name} asks for another.")
        self.system.save(folder / "model")
        self.dtypes = sorted({"float32", self.run.settings.dtype})

    def _loaded(self) -> Encoder:
        self.run.load_method()
        assert isinstance(self.run.system, Encoder)
        return self.run.system.to(self.device)

    def _clock(self) -> float:
        """On one thread it counts CPU time, which other work on the machine hardly moves."""
        return time.process_time() if self.device.type == "cpu" and torch.get_num_threads() == 1 else clock(self.device)

    def _peer(self, dtype: str, attention: str) -> Any:
        from sentence_transformers import CrossEncoder

        return CrossEncoder(
            str(self.folder / "model"),
            device=str(self.device),
            max_length=self.system.max_length,
            model_kwargs={"dtype": dtype, "attn_implementation": attention},
            activation_fn=torch.nn.Identity(),
        )

    def _we_predict(self, examples: list[Example]) -> np.ndarray:
        chunks = (examples[start : start + CHUNK_ROWS] for start in range(0, len(examples), CHUNK_ROWS))
        answers = [answer for chunk in chunks for answer in self.system.eval().answer(self.task, chunk)]
        return np.array([list((answer.scores or {}).values()) for answer in answers])

    def _peer_predicts(self, examples: list[Example], dtype: str, attention: str, batch_size: int) -> Callable[[], Any]:
        model = self._peer(dtype, attention)
        pairs = list(map(self.system.rows.segments, examples))
        return lambda: log_softmax(model.predict(pairs, batch_size=batch_size, show_progress_bar=False), axis=1)

    def predicting(self, batch_sizes: Sequence[int]) -> Iterator[Entry]:
        examples = list(self.task.test)
        yield Entry(OURS, self.run.settings.dtype, lambda: partial(self._we_predict, examples))
        yield Entry(f"{PEER} defaults", "", partial(self._peer_predicts, examples, "float32", "sdpa", 32))
        for dtype, attention, size in product(self.dtypes, ("sdpa", "eager"), batch_sizes):
            work = partial(self._peer_predicts, examples, dtype, attention, size)
            yield Entry(f"{PEER} tuned", f"{dtype}, {attention}, batch {size}", work)

    def _we_train(self) -> Callable[[], None]:
        system = self._loaded()

        def fit() -> None:
            with trainer_for(system.settings, max_epochs=1, limit_val_batches=0) as trainer:
                trainer.fit(system, datamodule=self.run.data)

        return fit

    def _peer_trains(self, dtype: str, rows_at_once: int, like_ours: bool) -> Callable[[], None]:
        from datasets import Dataset
        from sentence_transformers.cross_encoder import CrossEncoderTrainer, CrossEncoderTrainingArguments
        from transformers import PrinterCallback

        model = self._peer("float32", "sdpa")
        if like_ours:
            for name, weight in model.model.named_parameters():
                weight.requires_grad_(self.system.network.get_parameter(name).requires_grad)
            for layer in model.modules():
                if isinstance(layer, torch.nn.Dropout):
                    layer.p = 0
        examples = list(self.task.train)
        first, second = zip(*map(self.system.rows.segments, examples), strict=True)
        labels = [self.task.format.labels.index(example.target) for example in examples]
        arguments = CrossEncoderTrainingArguments(
            str(self.folder / "peer"),
            num_train_epochs=1,
            per_device_train_batch_size=rows_at_once,
            gradient_accumulation_steps=self.system.settings.batch_size // rows_at_once,
            bf16=dtype == "bfloat16",
            use_cpu=self.device.type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_dict({"first": first, "second": second, "label": labels})
        trainer = CrossEncoderTrainer(model, arguments, rows)
        trainer.remove_callback(PrinterCallback)

        def fit() -> None:
            trainer.train()

        return fit

    def training(self, batch_sizes: Sequence[int]) -> Iterator[Entry]:
        """A step has the same rows for all. Tuned, the peer also freezes what we freeze, and has no dropout."""
        step = self.system.settings.batch_size
        yield Entry(OURS, self.run.settings.dtype, self._we_train)
        yield Entry(f"{PEER} defaults", "", partial(self._peer_trains, "float32", step, False))
        for dtype, size in product(self.dtypes, [size for size in batch_sizes if step % size == 0]):
            yield Entry(f"{PEER} tuned", f"{dtype}, {size} at once", partial(self._peer_trains, dtype, size, True))

    def _timed(self, entry: Entry) -> tuple[float, Any]:
        work = entry.prepare()
        start = self._clock()
        scores = work()
        seconds = self._clock() - start
        note(f"{entry.tool} {entry.setting}: {seconds:.2f} s")
        return seconds, scores

    def rows(self, work: str, field: Sequence[Entry], pairs: int, repeats: int) -> Iterator[list[str]]:
        """The first round warms up and finds each tool's best setting. These then take turns."""
        trials = {entry: self._timed(entry) for entry in field}
        tools = dict.fromkeys(entry.tool for entry in field)
        best = [min((entry for entry in field if entry.tool == tool), key=lambda e: trials[e][0]) for tool in tools]
        rounds = [[self._timed(entry)[0] for entry in best] for _ in range(repeats)]
        medians = list(map(median, zip(*rounds, strict=True)))
        our_scores = trials[best[0]][1]
        for entry, seconds in zip(best, medians, strict=True):
            scores = trials[entry][1]
            difference = "" if scores is None or entry is best[0] else f"{np.abs(scores - our_scores).max():.0e}"
            yield [work, entry.tool, entry.setting, f"{pairs / seconds:.0f}", f"{seconds / medians[0]:.2f}", difference]


def encoder_race(settings: RunSettings, batch_sizes: Sequence[int], repeats: int) -> Iterator[list[str]]:
    """Gives rows under HEADER."""
    with TemporaryDirectory() as folder:
        race = Race(settings, Path(folder))
        yield from race.rows("predict", list(race.predicting(batch_sizes)), len(race.task.test), repeats)
        yield from race.rows("train", list(race.training(batch_sizes)), len(race.task.train), repeats)
