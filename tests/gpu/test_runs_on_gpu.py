"""Whole runs on a real GPU."""

import pytest

pytestmark = pytest.mark.gpu


def check(run):
    assert run["device"] == "cuda"
    assert run["results"][0]["cost"]["peak_memory_mb"] > 0
    assert all(sample["valid"] for sample in run.samples() if sample["decoding"] != "free")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "auto"},
        {"task": "bundles", "method": "per-candidate"},
        {"task": "bundles", "method": "clhe"},
        {"task": "rerank", "method": "mm"},
    ],
)
def test_a_method(smoke, settings):
    check(smoke(device="cuda", **settings))


def test_the_paper_settings_in_8_bits(smoke):
    sizes = {"train_size": 16, "limit": 4, "validation_size": 2}
    check(smoke(profile="paper", model="random:llama", data="demo", device="cuda", **sizes))
