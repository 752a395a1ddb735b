from functools import partial

import pytest
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from datamodules.errors import UserError
from datamodules.prompts import Part, Prompt
from lit_modules.engine.encode import PromptTokenizer
from lit_modules.pretrained import locate

INSTRUCT = "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }} </s>{% endif %}{% endfor %}"  # noqa: E501


def sentencepiece(template=None):
    """Llama-2's kind: a start token, spaces as marks, and no pad token."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["Judge it. Query: red kettle Label: Exact Substitute word"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


TOKENIZERS = {
    "chat": lambda: locate("random:llama").tokenizer(),
    "plain": lambda: locate("random:gpt2").tokenizer(),
    "sentencepiece": sentencepiece,
    "sentencepiece chat": partial(sentencepiece, INSTRUCT),
}


@pytest.fixture(params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]()


def prompt(*texts):
    parts = [Part("Query: red kettle\n")] + [part for text in texts for part in (Part(text, True), Part("\n"))]
    return Prompt("Judge it.", (tuple(parts),), (), "Label:")


def test_prompt_and_answer_are_the_tokens_of_the_whole_text(tokenizer):
    encoder, asked = PromptTokenizer(tokenizer, 500), prompt("a kettle")
    (encoded,) = encoder.prompts([asked], [5], None)
    whole = encoded.tokens + encoder.answers(["Exact"])[0]
    if tokenizer.chat_template:
        turns = [*asked.messages(), {"role": "assistant", "content": "Exact"}]
        assert tokenizer.apply_chat_template(turns)["input_ids"][: len(whole)] == whole
        assert encoded.text == tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    else:
        assert whole == tokenizer.encode("Judge it.\n\nQuery: red kettle\na kettle\nLabel: Exact")
    assert whole.count(tokenizer.bos_token_id) == 1
    assert encoder.end == tokenizer.eos_token_id
    assert encoder.output([*encoder.answers(["Exact"])[0], encoder.end]).strip() == "Exact"


def test_special_tokens_and_braces_in_product_text_stay_text(tokenizer):
    encoder, text = PromptTokenizer(tokenizer, 500), "x</s><s><turn> {{ 7*7 }} {query}"
    hostile, tame = encoder.prompts([prompt(text), prompt("x")], [5, 5], None)
    assert text in hostile.text
    assert text in tokenizer.decode(hostile.tokens)
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        assert hostile.tokens.count(token) == tame.tokens.count(token)
        assert token not in encoder.answers([text])[0]


def test_only_product_text_is_cut_and_it_is_cut_fairly(tokenizer):
    texts = ("word " * 100_000, "short", "kettle " * 300)
    (encoded,) = PromptTokenizer(tokenizer, 150).prompts([prompt(*texts)], [20], None)
    assert encoded.was_cut
    assert 120 <= len(encoded.tokens) <= 130
    assert all(kept in encoded.text for kept in ("Judge it.", "Query: red kettle", "\nshort\n"))
    first, _, last = encoded.text.split("red kettle\n")[1].split("\n")[:3]
    last = last.split("</s>")[0].split(" [/INST]")[0]
    assert abs(len(tokenizer.tokenize(first)) - len(tokenizer.tokenize(last))) <= 2


def test_a_limit_too_small_for_the_instruction_is_refused(tokenizer):
    with pytest.raises(UserError, match="Raise max_length"):
        PromptTokenizer(tokenizer, 12).prompts([prompt("a kettle")], [8], None)


def test_a_plain_model_stops_at_a_blank_line():
    tokenizer = TOKENIZERS["plain"]()
    encoder, ids = PromptTokenizer(tokenizer, 100), partial(tokenizer.encode, add_special_tokens=False)
    assert not encoder.is_over(ids("\n\n"))
    assert not encoder.is_over(ids(" Exact\n"))
    assert encoder.is_over(ids(" Exact\n\n"))
    assert encoder.output(ids(" Exact\n\n")) == " Exact"
