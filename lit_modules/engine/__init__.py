"""The token engine: stock transformers models, run without paying twice for repeated text."""
