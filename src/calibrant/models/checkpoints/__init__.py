"""Finds, fingerprints and reads a model's files. Only `loading` and `setfit` need torch."""
