"""Summarising photos, beside a plain `generate` loop at the same settings."""

import time
from collections.abc import Iterator

from benchmarks.runs.assembly import load_data
from benchmarks.settings import RunSettings
from datamodules.files.media import open_photo
from lit_modules.features.summaries import BATCH, Summariser, summary_prompt
from lit_modules.llm.backbone import Backbone
from lit_modules.llm.module import LanguageModel
from lit_modules.settings import LanguageModelSettings

HEADER = ["tool", "seconds a photo", "times ours", "same summaries"]


def photo_race(settings: RunSettings, count: int) -> Iterator[list[str]]:
    assert isinstance(settings, LanguageModelSettings)
    photos = load_data(settings).tasks[settings.task[0]].catalogue.photos
    wording = settings.summaries
    paths = list(photos.gather(range(min(count, len(photos.ids)))).values())
    summariser = Summariser(settings, LanguageModel)
    system = summariser.system
    prompts = [summary_prompt(wording.question, path) for path in paths]
    start = time.perf_counter()
    ours = [
        text
        for first in range(0, len(paths), BATCH)
        for text in system.reply(prompts[first : first + BATCH], wording.max_new_tokens)
    ]
    seconds = (time.perf_counter() - start) / len(paths)
    yield ["aislebench", f"{seconds:.2f}", "1.00", ""]

    assert summariser.pretrained
    stock = Backbone(summariser.pretrained, summariser.settings, for_photos=True)
    processor = stock.vision.processor
    model = stock.model
    same = 0
    stock.runner.use_attention(ours=False)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": wording.question}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    start = time.perf_counter()
    for path, summary in zip(paths, ours, strict=True):
        inputs = processor(text=[text], images=[[open_photo(path)]], return_tensors="pt").to(model.device, model.dtype)
        written = model.generate(**inputs, max_new_tokens=wording.max_new_tokens, do_sample=False)
        same += (
            processor.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip() == summary
        )
    plain = (time.perf_counter() - start) / len(paths)
    yield ["generate, a photo at a time", f"{plain:.2f}", f"{plain / seconds:.2f}", f"{same / len(paths):.0%}"]
