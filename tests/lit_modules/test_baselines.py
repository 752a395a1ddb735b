"""The fine-tuned baselines learn, and plain transformers gives the same answers from their checkpoints."""

import pytest
import transformers as tf


def trained(smoke, task, method, **settings):
    run = smoke(task, method=method, validation_size=0, **settings)
    checkpoint = run["results"][0]["checkpoint"]
    own = [sample for sample in run.samples() if sample["system"] == method]
    return run, checkpoint, tf.AutoTokenizer.from_pretrained(checkpoint), own


def test_an_encoder_learns_to_tag(smoke):
    run, checkpoint, tokenizer, samples = trained(
        smoke, "queryner", "bert", train_size=400, epochs=3, learning_rate=0.003
    )
    assert run["results"][0]["metrics"]["f1"]["value"] > 0.9
    model = tf.AutoModelForTokenClassification.from_pretrained(checkpoint)
    for sample in samples:
        words = sample["inputs"]["tokens"]
        inputs = tokenizer(" " + " ".join(words), return_tensors="pt")
        best = model(**inputs).logits[0].argmax(-1).tolist()
        firsts = [inputs.char_to_token(len(" ".join(["", *words[:number]]))) for number in range(len(words))]
        assert sample["prediction"] == [model.config.id2label[best[place]] for place in firsts]


def test_an_encoder_scores_query_and_product_as_a_pair(smoke):
    _, checkpoint, tokenizer, samples = trained(smoke, "esci", "bert")
    model = tf.AutoModelForSequenceClassification.from_pretrained(checkpoint)
    for sample in samples:
        inputs = tokenizer(
            f"Query: {sample['inputs']['query']}", f"Product: {sample['inputs']['title']}", return_tensors="pt"
        )
        assert list(sample["scores"].values()) == pytest.approx(
            model(**inputs).logits[0].log_softmax(-1).tolist(), abs=1e-5
        )


def test_an_encoder_decoder_learns_to_write(smoke):
    settings = {"train_size": 200, "epochs": 2, "learning_rate": 0.01, "max_new_tokens": 32, "limit": 6}
    run, checkpoint, tokenizer, samples = trained(smoke, "amasum", "t5", **settings)
    assert run["results"][0]["metrics"]["rouge1"]["value"] > 0.3
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(checkpoint)
    for sample in samples:
        written = model.generate(**tokenizer(sample["prompt"], return_tensors="pt"), max_new_tokens=32)
        assert sample["output"] == tokenizer.decode(written[0], skip_special_tokens=True)
