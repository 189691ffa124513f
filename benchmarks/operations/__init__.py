"""A store and a schedule left alone: the figures of docs/evidence/operations.md."""
