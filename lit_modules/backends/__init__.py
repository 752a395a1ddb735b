"""Where a language model runs when it is not in this process: behind an OpenAI-compatible server."""
