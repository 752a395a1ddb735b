"""OpenVINO GenAI's side of the race. It runs as a script in its own environment, since its exporter pins transformers.

python openvino_peer.py export MODEL FOLDER
python openvino_peer.py generate JOB.json
"""

import json
import resource
import sys
import time
from os.path import commonprefix
from pathlib import Path
from typing import Any


def export(model: str, folder: str) -> None:
    from openvino import save_model
    from openvino_tokenizers import convert_tokenizer
    from optimum.intel import OVModelForCausalLM
    from transformers import AutoTokenizer

    exported = OVModelForCausalLM.from_pretrained(model, export=True, compile=False, load_in_8bit=False)
    exported.save_pretrained(folder)
    converted = convert_tokenizer(AutoTokenizer.from_pretrained(model), with_detokenizer=True)
    for name, part in zip(("tokenizer", "detokenizer"), converted, strict=True):
        save_model(part, Path(folder, f"openvino_{name}.xml"))


def generate(path: str) -> None:
    """Prints the seconds, the peak memory and the outputs."""
    import openvino_genai as genai

    job = json.loads(Path(path).read_bytes())
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = job["batch_tokens"]
    scheduler.cache_size = 1
    precision = {"float32": "f32", "bfloat16": "bf16"}[job["dtype"]]
    options = {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": job["threads"],
    }
    pipeline = genai.ContinuousBatchingPipeline(job["model"], scheduler, "CPU", options)
    config = genai.GenerationConfig()
    config.stop_token_ids = set(job["stop_token_ids"])
    config.apply_chat_template = False
    start = time.perf_counter()
    # Requests that arrive together share nothing, so their common start is put into the cache first.
    config.max_new_tokens = 1
    pipeline.generate([commonprefix(job["prompts"])], [config])  # noqa: RUF071  These are texts, and no paths.
    config.max_new_tokens = job["limit"]
    results = pipeline.generate(job["prompts"], [config] * len(job["prompts"]))
    seconds = time.perf_counter() - start
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([seconds, megabytes, [result.m_generation_ids[0] for result in results]]))


if __name__ == "__main__":
    modules: dict[str, Any] = sys.modules
    modules["openvino_telemetry"] = None  # OpenVINO then sends no usage statistics.
    work: Any = {"export": export, "generate": generate}[sys.argv[1]]
    work(*sys.argv[2:])
