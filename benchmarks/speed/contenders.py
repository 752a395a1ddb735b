"""Each tool's way of doing one job. The clock covers tokenising and the work, and leaves out loading."""

import contextlib
import json
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import yaml

from benchmarks.runs.folder import Results
from benchmarks.runs.meter import Meter
from benchmarks.runs.run import Run
from benchmarks.settings import RunSettings
from benchmarks.speed.ceiling import Operations
from datamodules.errors import UserError
from datamodules.files.cache import built_once, cache_folder, write_json
from datamodules.hashing import digest_files
from lit_modules.adapters.card import read_card
from lit_modules.hardware import device_of
from lit_modules.settings import LanguageModelSettings


@dataclass(frozen=True)
class Job:
    settings: RunSettings
    model: Path
    """For the peers: the same weights, with any adapter folded in."""
    prompts: list[str]
    answers: list[str]
    options: tuple[str, ...]
    answer_prefix: str
    end: str
    limit: int
    ceiling: float
    stop_token_ids: list[int]

    @property
    def training(self) -> LanguageModelSettings:
        assert isinstance(self.settings, LanguageModelSettings)
        return self.settings


@dataclass
class Outcome:
    seconds: float
    peak_memory_mb: float
    outputs: dict[str, list[str]] = field(default_factory=dict)
    """By decoding."""
    loss: float | None = None
    """The mean over the training steps."""
    ceiling_share: float | None = None
    whole_seconds: float = 0.0


def job_seconds(run: Results) -> float:
    return run.method_results[0]["cost"]["fit_seconds" if run.settings.trains else "predict_seconds"]


def _outcome(run: Results, scratch: Path) -> Outcome:
    result = run.method_results[0]
    outputs = dict[str, list[str]]()
    seconds = job_seconds(run)
    peak = result["cost"]["peak_memory_mb"]
    if run.settings.trains:
        losses = [step["train/loss"] for step in read_card(scratch / str(result["checkpoint"])).history]
        return Outcome(seconds, peak, loss=mean(losses))
    for sample in run.samples():
        outputs.setdefault(sample["decoding"] or "", []).append(sample["output"] or "")
    return Outcome(seconds, peak, outputs)


class _CountedRun(Run):
    def load_method(self) -> None:
        super().load_method()
        system: Any = self.system
        self.operations = Operations(system.runner)


def ours(job: Job, scratch: Path) -> Outcome:
    with contextlib.chdir(scratch):
        outcome = _outcome((run := _CountedRun(job.settings)).carry_out(), scratch)
    return replace(outcome, ceiling_share=run.operations.total / outcome.seconds / job.ceiling)


def our_command(job: Job, scratch: Path) -> Outcome:
    (scratch / "job.yaml").write_text(yaml.safe_dump(job.settings.as_config()))
    words = ["run", "benchmark", "--config", "job.yaml", "--out", "run"]
    subprocess.run([sys.executable, "-m", "benchmarks", *words], cwd=scratch, capture_output=True, check=True)
    return _outcome(Results(scratch / "run"), scratch)


def _openvino(python: str, *words: object) -> str:
    script = Path(__file__).with_name("openvino_peer.py")
    done = subprocess.run([python, "-P", script, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"OpenVINO failed: {done.stderr.strip()[-600:]}")
    return done.stdout


def export_for_openvino(job: Job, python: str) -> None:
    """It takes half a minute, so it is cached."""

    def export(draft: Path) -> None:
        _openvino(python, "export", job.model, draft)

    place = cache_folder("openvino") / digest_files(job.model.glob("*.safetensors"))
    folder = built_once(place, export)
    job.model.with_name("openvino").symlink_to(folder)


def openvino(job: Job, scratch: Path, python: str, batch_tokens: int) -> Outcome:
    content = {
        "model": str(job.model.with_name("openvino")),
        "prompts": job.prompts,
        "limit": job.limit,
        "stop_token_ids": job.stop_token_ids,
        "dtype": job.settings.dtype,
        "threads": torch.get_num_threads(),
        "batch_tokens": batch_tokens,
    }
    write_json(scratch / "job.json", content)
    seconds, megabytes, outputs = json.loads(_openvino(python, "generate", scratch / "job.json").splitlines()[-1])
    return Outcome(seconds, megabytes, {"free": outputs})


def _harness(job: Job, batch_size: int, attention: str) -> Any:
    from lm_eval.models.huggingface import HFLM

    device = str(device_of(job.settings))
    return HFLM(
        str(job.model),
        dtype=job.settings.dtype,
        batch_size=batch_size,
        device=device,
        add_bos_token=False,
        attn_implementation=attention,
    )


def _instances(kind: str, arguments: list[tuple]) -> list[Any]:
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, pair, number) for number, pair in enumerate(arguments)]


def lm_eval_likelihood(job: Job, scratch: Path, batch_size: int, attention: str) -> Outcome:
    model = _harness(job, batch_size, attention)
    pairs = [(prompt, job.answer_prefix + option + job.end) for prompt in job.prompts for option in job.options]
    with Meter() as meter:
        scores = [score for score, _ in model.loglikelihood(_instances("loglikelihood", pairs), disable_tqdm=True)]
        best = torch.tensor(scores).view(len(job.prompts), -1).argmax(-1).tolist()
        return Outcome(meter.seconds, meter.peak_memory_mb, {"constrained": [job.options[n] for n in best]})


def lm_eval_generation(job: Job, scratch: Path, batch_size: int, attention: str) -> Outcome:
    model = _harness(job, batch_size, attention)
    options = {"until": [job.end], "max_gen_toks": job.limit, "do_sample": False}
    requests = _instances("generate_until", [(prompt, options) for prompt in job.prompts])
    with Meter() as meter:
        outputs = model.generate_until(requests, disable_tqdm=True)
        return Outcome(meter.seconds, meter.peak_memory_mb, {"free": outputs})


def trl(job: Job, scratch: Path, rows_at_once: int = 0, attention: str = "sdpa", **options: Any) -> Outcome:
    import datasets
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, PrinterCallback

    from lit_modules.quantization import bitsandbytes

    bitsandbytes()
    from trl import SFTConfig, SFTTrainer

    settings = job.training
    lora = job.training.lora
    datasets.disable_progress_bars()
    model = AutoModelForCausalLM.from_pretrained(
        job.model, dtype=settings.dtype, attn_implementation=attention, use_kernels=False
    )
    at_once = rows_at_once or settings.batch_size
    rows = {"prompt": job.prompts, "completion": [job.answer_prefix + answer + job.end for answer in job.answers]}
    config = SFTConfig(
        str(scratch),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=1 if options.get("packing") else settings.batch_size // at_once,
        learning_rate=settings.learning_rate,
        lr_scheduler_type=settings.schedule,
        bf16=settings.dtype == "bfloat16",
        use_cpu=device_of(settings).type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    adapter = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets,
        task_type="CAUSAL_LM",
    )
    with Meter() as meter:
        trainer = SFTTrainer(model, config, train_dataset=datasets.Dataset.from_dict(rows), peft_config=adapter)
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train().training_loss
        return Outcome(meter.seconds, meter.peak_memory_mb, loss=loss)
