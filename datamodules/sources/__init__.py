"""Readers of the publishers' layouts, one per task."""
