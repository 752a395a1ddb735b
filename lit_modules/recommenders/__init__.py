"""Rankers of items that need no language model."""
