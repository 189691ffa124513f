"""Measurements behind docs/evidence/speed.md and docs/evidence/dac-plus.md. They are not part of the wheel."""
