"""The `encoder` method: a small pretrained encoder, fine-tuned."""
