"""Exported calibrators: their folder, and decisions from it."""
