"""Suite files: their schema, their reader, and the built-in ones."""
