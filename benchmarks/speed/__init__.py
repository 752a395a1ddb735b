"""aislebench beside lm-eval and TRL, on the same prompts, model and precision: `python -m benchmarks.speed`."""
