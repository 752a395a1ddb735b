"""Pairwise judging of written text, by people or by a model."""
