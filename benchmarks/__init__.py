"""Measurements behind docs/speed.md and docs/dac-plus.md. They are not part of the wheel."""
