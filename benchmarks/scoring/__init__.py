"""From samples to scores, intervals and verdicts."""
