"""Converts a model to ONNX, and runs it without torch."""
