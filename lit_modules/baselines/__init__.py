"""Systems to compare a tuned language model with."""
