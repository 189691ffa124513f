"""Measurements behind docs/evidence. They are not part of the wheel."""
