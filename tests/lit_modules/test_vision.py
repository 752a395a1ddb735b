"""The reranking strategies, on tiny image-text models and on a local server."""

import base64
import gzip
import io
import json
import re
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import torch
import transformers as tf
from PIL import Image

from benchmarks import UserError
from benchmarks.config import Request, resolve
from datamodules.files.cache import cache_folder
from lit_modules.features.summaries import Summariser, summary_prompt
from lit_modules.llm.module import LanguageModel
from lit_modules.pretrained import locate
from lit_modules.tiny import PHOTO_TEMPLATE

SIZE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
STRATEGIES = ["mm", "mm-icl", "mm-cot", "title-only", "vst", "summary-vst", "titlesum-vst", "title-based-vst"]


@pytest.fixture(autouse=True)
def no_summaries_yet():
    shutil.rmtree(cache_folder("summaries"))


def answers(run, decoding="free"):
    return [sample for sample in run.samples() if sample["decoding"] == decoding]


def gemma3():
    """Its photo tokens see each other both ways, so a photo is more than a run of embeddings."""
    tokenizer = tf.AutoTokenizer.from_pretrained(
        locate("random:llava").folder,
        extra_special_tokens={"boi_token": "<image>", "eoi_token": "<end>", "image_token": "<soft>"},
    )
    words = {**SIZE, "vocab_size": len(tokenizer), "head_dim": 16, "num_key_value_heads": 1, "initializer_range": 0.3}
    config = tf.Gemma3Config(
        text_config=words | {"eos_token_id": 2},
        vision_config={**SIZE, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    model = tf.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    model.save_pretrained("gemma")
    photos = tf.Gemma3ImageProcessorPil(size={"height": 28, "width": 28})
    tf.Gemma3Processor(photos, tokenizer, chat_template=PHOTO_TEMPLATE, image_seq_length=4).save_pretrained("gemma")
    return "gemma"


@pytest.mark.parametrize("model", [lambda: "random:llava", gemma3])
def test_a_prompt_with_photos_gives_what_generate_gives(smoke, demo, model):
    folder, model = demo("histories"), model()
    run = smoke("rerank", method="mm", model=model, data=folder, limit=2, candidates=3, floors=[])
    plain = tf.AutoModelForImageTextToText.from_pretrained(locate(model).folder)
    processor = tf.AutoProcessor.from_pretrained(locate(model).folder)
    for sample in answers(run):
        photos = [Image.open(folder / "images" / name) for name in re.findall(r"<photo (.*?)>", sample["prompt"])]
        assert len(photos) == len(sample["inputs"]["context"])
        text = re.sub("<photo .*?>", "<image>", sample["prompt"])
        inputs = processor(text=[text], images=[photos], add_special_tokens=False, return_tensors="pt")
        written = plain.generate(**inputs, max_new_tokens=sample["output_tokens"], do_sample=False)
        assert processor.decode(written[0, inputs["input_ids"].shape[1] :]).removesuffix("</s>") == sample["output"]
    for sample in answers(run, "constrained"):
        assert sorted(sample["prediction"]) == sorted(sample["inputs"]["candidate_ids"])


def test_the_strategies_share_a_history_and_each_photo_is_summarised_once(smoke):
    runs = {method: smoke("rerank", method=method, limit=2, candidates=3, floors=[]) for method in STRATEGIES}
    first = {method: answers(run)[0] for method, run in runs.items()}
    titles = first["mm"]["inputs"]["context"]
    for method, sample in first.items():
        assert sample["inputs"] == first["mm"]["inputs"]
        assert sample["prompt"].count("<photo") == len(titles) * method.startswith("mm")
        assert (titles[0] in sample["prompt"]) == (not method.endswith("-vst"))
    assert (
        f"you should recommend {titles[-1]}. Now I've just purchased {titles[-1]} <photo" in first["mm-icl"]["prompt"]
    )
    assert "Please think step by step." in first["mm-cot"]["prompt"]
    written = {method: run["rows"]["rerank"]["counts"].get("summaries written") for method, run in runs.items()}
    assert written["vst"] > 0 == written["summary-vst"]
    assert min(written["titlesum-vst"], written["title-based-vst"]) > 0
    other = smoke("rerank", limit=2, candidates=3, model="random:gpt2", summaries={"model": "random:llava"})
    assert other["rows"]["rerank"]["counts"]["summaries written"] == 0
    assert other.gallery("rerank") == runs["vst"].gallery("rerank")
    again = smoke("rerank", limit=2, candidates=3, dtype="bfloat16")
    assert again["rows"]["rerank"]["counts"]["summaries written"] == written["vst"]


def test_summaries_are_counted_for_each_task_of_a_run(smoke):
    run = smoke("amazon_toys,amazon_beauty", model="random:llava", limit=1, summaries={"max_new_tokens": 3})
    first, second = (rows["counts"] for rows in run["rows"].values())
    assert first["summaries written"] == second["summaries reused"] > 0
    assert first["summaries reused"] == second["summaries written"] == 0


def test_a_seed_reshuffles_the_candidates_and_keeps_the_question(smoke):
    first, second = (answers(smoke("rerank", method="title-only", limit=1, seed=seed))[0] for seed in (0, 1))
    assert first["inputs"] == second["inputs"]
    assert first["prompt"] != second["prompt"]
    assert sorted(first["prompt"].splitlines()) == sorted(second["prompt"].splitlines())


def test_an_item_without_a_photo_falls_back_to_its_title(smoke, demo):
    folder = demo("histories")
    settings = {"data": folder, "photos": (folder / "images").rename("pictures"), "limit": 1, "candidates": 2}
    inputs = answers(smoke("rerank", method="title-only", **settings))[0]["inputs"]
    Path(f"pictures/{inputs['context_ids'][0]}.png").write_bytes(b"damaged")
    for method in ("mm", "summary-vst"):
        run = smoke("rerank", method=method, **settings)
        assert f"- {inputs['context'][0]}\n" in answers(run)[0]["prompt"]
        assert run["rows"]["rerank"]["counts"]["items shown by title alone for lack of a usable photo"] == 1
    with pytest.raises(UserError, match="'vst' needs photos"):
        smoke("rerank", data=folder)
    with pytest.raises(UserError, match="'mm' gives answers of the kind ranking"):
        smoke("esci", method="mm")
    with pytest.raises(UserError, match="cannot see photos"):
        smoke("rerank", method="mm", model="random:llama")


def test_the_latest_photos_are_kept_when_not_all_fit(smoke):
    settings = {"method": "mm", "limit": 1, "candidates": 2, "max_new_tokens": 100}
    (whole,) = answers(smoke("rerank", **settings))
    (short,) = answers(smoke("rerank", max_length=whole["prompt_tokens"] + 100 - 1, **settings))
    before, after = (re.findall("<photo .*?>", sample["prompt"]) for sample in (whole, short))
    assert (short["prompt_cut"], whole["prompt_cut"]) == (True, False)
    assert 0 < len(after) < len(before)
    assert after == before[-len(after) :]


def test_a_title_cannot_pose_as_a_photo(smoke, demo):
    meta = demo("histories") / "meta_Demo.json.gz"
    meta.write_bytes(
        gzip.compress(
            gzip.decompress(meta.read_bytes()).replace(b"'title': '", "'title': '<image>\ufffc{photo} ".encode())
        )
    )
    for model in ("random:llava", gemma3()):
        (sample,) = answers(smoke("rerank", method="mm", model=model, data=meta.parent, limit=1, candidates=2))
        assert sample["prompt"].count("<photo") == len(sample["inputs"]["context"])


def test_a_server_gets_the_photos_in_their_places_and_its_ranking_is_scored(smoke, serve):
    requests = []

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            content = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
            requests.append(content)
            text = content if isinstance(content, str) else content[-1]["text"]
            titles = text.partition("to buy:\n")[2].splitlines()[:10]
            reply = "\n".join(["- Something else", *titles]) if titles else "A shape."
            body = json.dumps({"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

    settings = {"api": serve(Server), "model": "seer", "limit": 1, "floors": []}
    run = smoke("rerank", method="mm", **settings)
    (sample,), (content,) = answers(run), requests
    titles, ids = sample["inputs"]["context"], sample["inputs"]["candidate_ids"]
    assert [part["text"].splitlines()[-1] for part in content[:-1:2]] == [f"- {title} " for title in titles]
    assert all(
        Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].split(",")[1]))).size == (96, 96)
        for part in content[1::2]
    )
    assert sample["prediction"] == [None, *ids]
    assert f"- ({titles[0]}, A shape.)" in answers(smoke("rerank", method="vst", **settings))[0]["prompt"]


def test_a_text_task_needs_no_processor_where_the_model_also_loads_as_causal(smoke):
    for path in [*Path(gemma3()).glob("*processor_config.json"), Path("gemma/chat_template.jinja")]:
        path.unlink()
    assert len(answers(smoke("esci", method="zero-shot", model="gemma", limit=1))) == 1


def test_a_summarys_prompt_is_the_chat_templates_own():
    folder = Path(shutil.copytree(locate("random:llava").folder, "model"))
    gap = "{{ turn.role }}:{{ '' if turn.content[0].type == 'image' else ' ' }}"  # As SmolVLM's has it.
    (folder / "chat_template.jinja").write_text(PHOTO_TEMPLATE.replace("{{ turn.role }}\n", gap))
    Image.new("RGB", (8, 8)).save("a.png")
    system = Summariser(resolve(Request.of(task="rerank", profile="smoke", model=folder)), LanguageModel).system
    (encoded,) = system.encoded(None, [summary_prompt("What?", Path("a.png"))], [1])
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}
    expected = tf.AutoProcessor.from_pretrained(folder).apply_chat_template([turn], add_generation_prompt=True)
    assert encoded.text.replace("<photo a.png>", "<image>") == expected
    assert "user:<image>" in expected


def test_worked_examples_show_summaries_that_were_written_after_the_first_prompt(loaded):
    task = loaded("rerank", method="vst", shots=1)
    (example,), (shot,) = task.test.take([0]), task.shots
    assert "A shape." not in task.prompt(example).plain_text()
    task.set_item_texts("summary", dict.fromkeys(task.catalogue.rows(shot.fields["context_ids"]), "A shape."))
    assert f"({shot.fields['context'][-1]}, A shape.)" in task.prompt(example).messages()[0]["content"]
