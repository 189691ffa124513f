"""A user's own labelled tables: read, numbered, split and checked."""
