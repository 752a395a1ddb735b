"""The engine against plain transformers, one unpadded row at a time."""

import random

import numpy as np
import pytest
import torch
import transformers as tf

from lit_modules.engine.attention import TreeLayout
from lit_modules.engine.cache import KVCache
from lit_modules.engine.generate import generate
from lit_modules.engine.grammar import Cursor, trie_of
from lit_modules.engine.runner import Runner
from lit_modules.engine.score import answer_losses
from lit_modules.engine.sequence import Sequence
from lit_modules.engine.tree import Tree, packs
from lit_modules.settings import EngineSettings

END = 2
COMMON = {
    "vocab_size": 40,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": END,
}
SMALL = {
    **COMMON,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GROUPED = {**SMALL, "num_key_value_heads": 2}
# Each architecture, and whether a tree gives its own answers on these prompts.
MODELS = {
    "llama": (lambda: tf.LlamaConfig(**GROUPED), True),
    "gpt2": (lambda: tf.GPT2Config(**COMMON, n_embd=32, n_layer=2, n_head=4), True),
    "qwen3": (lambda: tf.Qwen3Config(**GROUPED, head_dim=16), True),
    "granite, scaled logits": (lambda: tf.GraniteConfig(**GROUPED, logits_scaling=0.5), True),
    "mistral, short window": (lambda: tf.MistralConfig(**GROUPED, sliding_window=9), False),
    "gemma2, capped scores": (lambda: tf.Gemma2Config(**GROUPED, head_dim=8), False),
    "bloom, alibi": (lambda: tf.BloomConfig(**COMMON, hidden_size=32, n_layer=2, n_head=4), False),
    "mamba, recurrent": (lambda: tf.MambaConfig(**COMMON, hidden_size=16, num_hidden_layers=2), False),
}


def build(name):
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(MODELS[name][0]()).eval()


def prompts(count, seed=0, shared=7):
    """One instruction, a few queries, and products of unequal length."""
    draw = random.Random(seed)

    def text(low, high):
        return [draw.randrange(3, 40) for _ in range(draw.randint(low, high))]

    instruction, queries = text(shared, shared), [text(2, 5) for _ in range(3)]
    return [instruction + draw.choice(queries) + text(4, 30) for _ in range(count)]


def log_probabilities(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer]


def greedy(model, prompt, limit, **options):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, do_sample=False, **options)
    return output[0, len(prompt) :].tolist()


def ends(tokens):
    return tokens[-1] == END


@pytest.mark.parametrize("seed", range(30))
def test_a_tree_holds_each_prefix_once_and_shows_a_node_only_its_ancestors(seed):
    draw = random.Random(seed)
    sequences = [[draw.randrange(3) for _ in range(draw.randint(1, 7))] for _ in range(draw.randint(1, 12))]
    tree = Tree.of(sequences)
    assert len(tree) == len({tuple(s[:end]) for s in sequences for end in range(1, len(s) + 1)})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert [j for j in range(len(tree)) if j <= node < tree.ends[j]] == path[: depth + 1].tolist()

    size = draw.randint(2, 15)
    split = list(packs(sequences, size))
    assert sorted(number for pack in split for number in pack) == list(range(len(sequences)))
    assert all(len(pack) == 1 or len(Tree.of([sequences[n] for n in pack])) <= size for pack in split)


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_equal_plain_rows(name):
    ours, plain = build(name), build(name)
    runner = Runner(ours, EngineSettings(pack_tokens=120))
    assert (runner.max_tree_length > 60) == MODELS[name][1]
    rows = prompts(9)
    rows.append(rows[0])
    answers = [[*row[-1 - number % 4 :], END] for number, row in enumerate(rows)]
    count = sum(map(len, answers))

    loss = sum(answer_losses(runner, rows, answers, [1 / count] * len(rows)))
    expected = -sum(log_probabilities(plain, *pair).sum() for pair in zip(rows, answers, strict=True)) / count
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    for mine, theirs in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, atol=1e-4, rtol=1e-4)


def test_long_prompts_of_unequal_depth_equal_plain_rows():
    model, draw = build("llama"), random.Random(0)
    rows = [[5, 6] + [draw.randrange(3, 40) for _ in range(length)] for length in (400, 30, 170, 260)]
    ((pack, logits),) = Runner(model, EngineSettings(pack_tokens=1000)).last_logits(rows, [len(row) for row in rows])
    expected = torch.cat([build("llama")(torch.tensor([rows[number]])).logits[0] for number in pack])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_option_scores_and_free_output_equal_plain_rows(name):
    plain, options = build(name), [[5], [5, 6], [7, 8, 9], [30]]
    sequences = [Sequence(prompt, 5, ends, options) for prompt in prompts(7)]
    assert len(list(generate(Runner(build(name), EngineSettings(pack_tokens=90)), sequences, [END]))) == 7
    for sequence in sequences:
        with torch.no_grad():
            expected = [log_probabilities(plain, sequence.prompt, [*option, END]).sum().item() for option in options]
        assert sequence.scores == pytest.approx(expected, abs=1e-4)
        assert sequence.tokens == greedy(plain, sequence.prompt, 5)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("settings", [{}, {"rows": 5, "pack_tokens": 40}, {"rows": 1}, {"drafts": False}])
@pytest.mark.parametrize("shared", [0, 7])
def test_generation_equals_greedy_generate(name, settings, shared):
    plain, rows = build(name), prompts(12, seed=1, shared=shared)
    sequences = [Sequence(prompt, 8 + 3 * number, ends) for number, prompt in enumerate([*rows, rows[0]])]
    list(generate(Runner(build(name), EngineSettings(**settings)), sequences, [END]))
    assert [sequence.tokens for sequence in sequences] == [greedy(plain, w.prompt, w.limit) for w in sequences]


@pytest.mark.parametrize("rows", [3, 192])
def test_rows_that_grow_shrink_and_replace_each_other_equal_greedy_generate(rows):
    plain, draw = build("llama"), random.Random(rows)
    sizes = [(150, 5), (140, 9), (3, 110), (70, 40), (31, 2), (32, 70), (9, 33)]
    sequences = [
        Sequence([5, *draw.choices(range(3, 40), k=length)], limit, lambda _: False) for length, limit in sizes
    ]
    list(generate(Runner(build("llama"), EngineSettings(rows=rows)), sequences, [END]))
    assert [sequence.tokens for sequence in sequences] == [
        greedy(plain, w.prompt, w.limit, eos_token_id=-1) for w in sequences
    ]


@pytest.mark.parametrize("seed", range(10))
def test_the_cache_keeps_each_row_and_never_shows_unwritten_memory(seed):
    draw, states = random.Random(seed), list(torch.randn(4, 200, 2, 3))
    cache, paths = KVCache(states, 5, 200), []
    cache._memory.fill_(torch.nan)
    for _ in range(40):
        if len(paths) == 5 or (paths and draw.random() < 0.5):
            cache.remove(row := draw.randrange(len(paths)))
            paths[row] = paths[-1]
            paths.pop()
        else:
            paths.append(np.array(draw.sample(range(200), draw.choice([1, 20, 32, 33, 160]))))
            cache.admit(paths[-1:], states)
        cache.fit(max(map(len, paths), default=0) + draw.randint(1, 40))
        assert cache.states().isfinite().all()
        assert cache.states()[0].is_contiguous()
        for row, path in enumerate(paths):
            assert torch.equal(cache.states()[:, row, :, : len(path)], torch.stack(states)[:, path].transpose(1, 2))


def test_a_draft_goes_on_from_the_longest_match_and_holds_no_virtual_token():
    def draft(prompt, tokens, draft_ratio):
        return Sequence(prompt, 99, ends, tokens=tokens).draft(draft_ratio)

    assert draft([4, 5, 6, 7, 8, 9, 6, 3], [4, 5, 6], 1) == [7, 8, 9]
    assert draft([4, 5, 6, 7, 8, 9, 6, 3], [6], 1) == [3]
    assert draft([4, 5, 6], [6], 0.75) == draft([4, 5, 6], [7], 9) == []
    assert draft([3], [8, 9, 8, 9], 2.5) == [8, 9, 8, 9, 8]
    assert draft([4, 5, 6, -1, 7], [4, 5], 2) == [6]


def test_generation_reads_from_the_device_once_a_pass_however_many_rows_there_are():
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            self.count += function.__name__ in ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__")
            return function(*arguments, **keywords or {})

    runner, calls = Runner(build("llama"), EngineSettings()), []
    runner.model.register_forward_hook(lambda *_: calls.append(1))
    with Reads() as reads:
        list(generate(runner, [Sequence(prompt, 20, lambda _: False) for prompt in prompts(30)], [END]))
    assert 10 < reads.count <= len(calls)


def test_output_that_follows_an_option_needs_no_decoding_step():
    model, (prompt,) = build("llama"), prompts(1)
    expected = greedy(model, prompt, 5)
    runner, calls = Runner(model, EngineSettings()), []
    model.register_forward_hook(lambda *_: calls.append(1))
    sequence = Sequence(prompt, 5, ends, [[3, 3], expected[:4]])
    list(generate(runner, [sequence], [END]))
    assert (sequence.tokens, len(calls)) == (expected, 2)  # The shared prefix, then the tree.


def test_drafts_save_passes_on_output_that_repeats():
    passes, outputs = [], []
    for drafts in (False, True):
        torch.manual_seed(0)
        model = tf.LlamaForCausalLM(tf.LlamaConfig(**GROUPED | {"initializer_range": 0.02})).eval()
        runner, calls = Runner(model, EngineSettings(drafts=drafts)), []
        model.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        sequences = [Sequence(prompt, 90, lambda _: False) for prompt in prompts(3)]
        list(generate(runner, sequences, [END]))
        passes.append(len(calls))
        outputs.append([sequence.tokens for sequence in sequences])
    assert outputs[0] == outputs[1]
    assert passes[1] < passes[0] * 0.7


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom, alibi"])
def test_constrained_output_equals_generate_with_allowed_tokens(name):
    pieces = {"open": [9, 10], "a": [11, 12, 13], "b": [11, 14], "c": [15], "d": [16, 17]}

    def trie_after(written):
        allowed = [] if len(written) == 6 else ["a", "b", "c", "d"] if len(written) % 2 else ["open"]
        return trie_of(allowed, [pieces[piece] for piece in allowed], END)

    answers = [[]]
    for _ in range(3):
        answers = [start + pieces["open"] + pieces[piece] for start in answers for piece in "abcd"]

    plain, runner = build(name), Runner(build(name), EngineSettings(rows=4))
    sequences = [Sequence(prompt, 16, ends, cursor=Cursor.start(trie_after)) for prompt in prompts(8)]
    list(generate(runner, sequences, [END]))
    copies = [sequence.constrained_copy() for sequence in sequences]
    list(generate(runner, copies, [END]))
    for sequence, copy in zip(sequences, copies, strict=True):

        def allowed(_, ids, start=len(sequence.prompt)):  # noqa: B008
            written = ids[start:].tolist()
            return [[*answer, END][len(written)] for answer in answers if answer[: len(written)] == written]

        assert sequence.tokens == greedy(plain, sequence.prompt, 16)
        assert [*copy.tokens, END] == greedy(plain, sequence.prompt, 16, prefix_allowed_tokens_fn=allowed)
    assert len({tuple(copy.tokens) for copy in copies}) > 1


@pytest.mark.parametrize("name", ["llama", "bloom, alibi"])
def test_a_generation_config_that_samples_is_ignored(name):
    model = build(name)
    model.generation_config = tf.GenerationConfig(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    sequences = [Sequence(prompt, 12, ends) for prompt in prompts(4)]
    list(generate(Runner(model, EngineSettings()), sequences, [END]))
    assert [sequence.tokens for sequence in sequences] == [greedy(build(name), w.prompt, 12) for w in sequences]


def test_changing_one_example_leaves_its_pack_mate_alone():
    runner = Runner(build("llama"), EngineSettings())
    mate, results = [3, 4, 30, 31, 32], []
    for other in ([3, 4, 5, 6, 7], [3, 4, 8, 9, 10]):
        tree = Tree.of([other, mate])
        results.append(runner.logits(TreeLayout(tree), np.array(tree.paths[1])))
    assert torch.equal(*results)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), ValueError("a broken layer")])
def test_a_real_error_in_the_self_check_surfaces(error):
    model = build("llama")
    errors = [error]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    model.model.layers[1].register_forward_pre_hook(fail_once)
    with pytest.raises(type(error)):
        Runner(model, EngineSettings())


@pytest.mark.parametrize(
    ("name", "path", "reason"),
    [
        ("mistral, short window", "mixed", "window at 9 tokens"),
        ("gemma2, capped scores", "plain", "capped scores"),
        ("bloom, alibi", "plain", "cannot be replaced"),
    ],
)
def test_a_slower_path_is_named_with_its_reason(name, path, reason):
    described = Runner(build(name), EngineSettings()).path(max_length=100)
    assert described["path"] == path
    assert reason in described["path_reason"]


@pytest.mark.parametrize(
    "config",
    [
        tf.RwkvConfig(**COMMON, hidden_size=16, num_hidden_layers=2),
        tf.PegasusConfig(
            **COMMON, init_std=0.2, d_model=32, decoder_layers=2, decoder_ffn_dim=32, forced_eos_token_id=None
        ),
    ],
    ids=["mixes up rows", "counts padding among the positions"],
)
def test_a_model_whose_own_batches_differ_gives_its_single_rows(config):
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(config).eval()
    rows = [[5, 6, 7], [8, 9, 10], *prompts(2)]
    expected = [greedy(model, row, 6) for row in rows]
    sequences = [Sequence(row, 6, ends) for row in rows]
    list(generate(Runner(model, EngineSettings()), sequences, [END]))
    assert [sequence.tokens for sequence in sequences] == expected
