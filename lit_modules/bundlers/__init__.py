"""The conventional bundle models that Bundle-LLM is compared with."""
