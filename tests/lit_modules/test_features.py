from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as tf
from PIL import Image
from scipy.sparse import csr_array

from lit_modules.features import encoders, lightgcn, vectors
from lit_modules.features.slots import SlotAttention
from lit_modules.features.sparse import as_tensor
from lit_modules.pretrained import locate
from lit_modules.settings import ItemVectorSettings

SETTINGS = ItemVectorSettings(method="features", module="", dtype="float32", device="cpu")
SIZE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_propagation_and_its_gradient_equal_the_dense_formula():
    edges = torch.tensor([[1.0, 1, 0], [0, 1, 1]])
    adjacency = torch.block_diag(edges, edges.T).roll(2, dims=1)
    operator = adjacency / (adjacency.sum(0) * adjacency.sum(1, keepdim=True)).sqrt()
    start, weights = torch.randn(5, 4, requires_grad=True), torch.randn(5, 4)
    expected = sum(operator.matrix_power(k) @ start for k in range(4)) / 4
    ours = lightgcn.propagated(as_tensor(lightgcn.normalised(*edges.numpy().nonzero(), (2, 3))), start)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad((own * weights).sum(), start) for own in (ours, expected)))


def test_lightgcn_finds_communities_and_masks_isolated_items():
    random, graph = np.random.default_rng(0), np.zeros((200, 41), dtype=np.float32)
    for user in range(200):
        graph[user, 10 * (user % 4) + random.choice(10, 4, replace=False)] = 1
    rows = lightgcn.item_vectors(csr_array(graph), SETTINGS)
    assert not rows[40].any()
    nearest = (rows[:40] @ rows[:40].T).fill_diagonal_(-99).argmax(1)
    assert (nearest // 10 == torch.arange(40) // 10).all()


def test_bundle_vectors_never_see_a_training_questions_bundle_or_a_supplied_tensor(loaded, demo):
    folder = demo("bundles")
    torch.save(torch.ones(288, 64), folder / "bundles_LightGCN_bi_feature.pt")
    torch.save(torch.eye(288), folder / "item_cf_feature.pt")
    task = loaded("bundles", data=folder, train_size=200)
    asked = {question.group for question in task.train}
    rows = [line.split(", ") for line in (folder / "bi_train.txt").read_text().splitlines()]
    known = {int(item) for name, *items in rows if name not in asked for item in items}
    assert set(vectors.computed(task, SETTINGS, "bi").any(1).nonzero()[:, 0].tolist()) == known
    assert vectors.computed(task, SETTINGS, "ui").equal(torch.eye(288))


def test_slot_attention_is_the_papers_equation_and_ignores_missing_slots():
    attention, slots = SlotAttention(), torch.randn(3, 64)
    two = slots[[0, 2]]
    expected = ((two @ attention.query.weight.T @ attention.key.weight @ two.T / 8).softmax(-1) @ two).mean(0)
    torch.testing.assert_close(attention(slots, torch.tensor([True, False, True])), expected)
    assert not attention(slots, torch.zeros(3, dtype=torch.bool)).any()


def test_blip2_gives_the_mean_of_its_queries():
    config = tf.Blip2Config(
        vision_config={**SIZE, "image_size": 28, "patch_size": 14, "initializer_range": 0.1},
        qformer_config={**SIZE, "hidden_size": 24, "encoder_hidden_size": 32},
        text_config={**SIZE, "model_type": "opt", "vocab_size": 50, "ffn_dim": 32},
        num_query_tokens=4,
    )
    model, processor = (
        tf.Blip2ForConditionalGeneration(config).eval(),
        tf.BlipImageProcessorPil(size={"height": 28, "width": 28}),
    )
    model.query_tokens.data.normal_()
    model.save_pretrained("blip")
    processor.save_pretrained("blip")
    (photo := Image.effect_noise((40, 40), 80).convert("RGB")).save("a.png")
    Path("b.png").write_text("no photo")
    seen = model.vision_model(processor(photo, return_tensors="pt")["pixel_values"]).last_hidden_state
    expected = model.qformer(query_embeds=model.query_tokens, encoder_hidden_states=seen).last_hidden_state.mean(1)
    rows = encoders.photo_vectors(locate("blip"), SETTINGS, [Path("b.png"), Path("a.png")])
    torch.testing.assert_close(rows, torch.cat([torch.zeros(1, 24), expected]))


def test_clap_hears_mono_at_48_khz_in_fixed_windows():
    audio = {"patch_embeds_hidden_size": 8, "hidden_size": 64, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    model = tf.ClapModel(
        tf.ClapConfig(text_config={**SIZE, "vocab_size": 50}, audio_config=audio, projection_dim=16)
    ).eval()
    extractor = tf.ClapFeatureExtractor(truncation="rand_trunc")
    model.save_pretrained("clap")
    extractor.save_pretrained("clap")
    sound = np.random.default_rng(0).uniform(-0.4, 0.4, 20 * 48_000) * np.linspace(0, 1, 20 * 48_000)
    soundfile.write("stereo.wav", np.stack([2 * sound, 0 * sound], 1), 48_000, "DOUBLE")
    soundfile.write("short.wav", sound[-8000:], 8000)
    Path("bad.wav").write_text("no sound")
    halves = model.get_audio_features(**extractor(np.split(sound, 2), sampling_rate=48_000, return_tensors="pt"))
    rows = encoders.sound_vectors(
        locate("clap"), SETTINGS, [Path(f"{name}.wav") for name in ("stereo", "short", "bad")]
    )
    torch.testing.assert_close(rows[0], halves.pooler_output.mean(0), atol=1e-4, rtol=1e-3)
    assert rows.any(1).tolist() == [True, True, False]


@pytest.mark.parametrize("lost", [2, 288])
def test_missing_photos_are_masked_and_reported(cli, demo, lost):
    folder = demo("bundles")
    for path in sorted(folder.glob("images/*"))[:lost]:
        path.write_bytes(b"damaged")
    status, output, _ = cli(
        "run", "benchmark", "--task", "bundles", "--profile", "smoke", "--data", folder, "--limit", 2
    )
    assert (status, f"{lost} items masked for lack of a media vector" in output) == (0, True)


def test_users_who_own_the_test_bundles_give_no_vectors(loaded, demo):
    folder = demo("bundles")
    settings = ItemVectorSettings(method="m", module="m")
    assert vectors.available(loaded("bundles", data=folder), settings, ["ui", "bi"]) == ["ui", "bi"]

    given, asked = ((folder / f"bi_test_{part}.txt").read_text().splitlines() for part in ("input", "gt"))
    with (folder / "ui_full.txt").open("a") as users:
        users.writelines(f"{one}, 0, {other.partition(',')[2]}\n" for one, other in zip(given, asked, strict=True))
    fitted = loaded("bundles", data=folder)
    torch.save(torch.ones(len(fitted.catalogue.ids), 4), folder / "item_cf_feature.pt")
    for task in (fitted, loaded("bundles", data=folder)):
        assert vectors.available(task, settings, ["ui", "bi"]) == ["bi"]
        assert any("own most test bundles" in reason for reason in task.source.counts)
    as_in_the_paper = ItemVectorSettings(method="m", module="m", features={"owners": True})
    assert vectors.available(task, as_in_the_paper, ["ui"]) == ["ui"]
