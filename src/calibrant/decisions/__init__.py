"""Decisions from a model's outputs: which method, which thresholds, and whether a new model is worse."""
