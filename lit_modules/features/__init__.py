"""Cached steps that add vectors and summaries to a catalogue."""
