"""A causal language model, with or without a LoRA adapter."""
