"""The engine on a real GPU. These need only torch, transformers and PEFT, and none of the shared fixtures."""

from random import Random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.shape import Race, default_sizes
from lit_modules.engine.generate import generate
from lit_modules.engine.runner import Runner
from lit_modules.engine.sequence import Sequence

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
END = 2
SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "eos_token_id": END,
}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2"])
@torch.no_grad()
def test_scores_and_outputs_equal_plain_rows(model_type):
    config = AutoConfig.for_model(model_type, **SMALL)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().to("cuda")
    random = Random(0)
    prompts = [[5, 6, 7, *random.choices(range(3, 99), k=length)] for length in (4, 19, 70)]
    options = [[5], [5, 6], [30]]
    runner = Runner(model, default_sizes(config, model.device, model.dtype))
    sequences = [Sequence(prompt, 5, lambda tokens: tokens[-1] == END, options) for prompt in prompts]
    list(generate(runner, sequences, [END]))

    runner.use_attention(ours=False)
    for sequence in sequences:
        start = len(sequence.prompt) - 1
        for option, score in zip(options, sequence.scores, strict=True):
            steps = model(input_ids=runner.tensor([sequence.prompt + option])).logits[0, start:].log_softmax(-1)
            assert score == pytest.approx(steps[range(len(steps)), [*option, END]].sum().item(), abs=1e-3)
        logits = model(input_ids=runner.tensor([sequence.prompt + sequence.tokens[:-1]])).logits[0, start:]
        assert sequence.tokens == logits.argmax(-1).tolist()


def test_writing_and_training_agree_with_transformers_and_peft():
    pytest.importorskip("peft")
    torch.manual_seed(0)
    race = Race(AutoConfig.for_model("llama", **SMALL), torch.device("cuda"), torch.float32, rows=8, batch_size=4)
    assert [row[-1] for row in race.rows(repeats=1)] == ["100%"] * 3
