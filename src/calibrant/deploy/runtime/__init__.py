"""Answering from an export. Nothing here fits anything."""
