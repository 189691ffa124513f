"""The result tables, and SQL over them."""
