"""The HTML report and the figures, built from the SQL views alone."""
