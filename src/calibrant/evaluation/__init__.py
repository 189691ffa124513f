"""Applies a fitted method to sets of model outputs, and scores it."""
