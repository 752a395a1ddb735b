"""Checkpoints, and merges of LoRA adapters."""
