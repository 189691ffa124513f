"""Writing an export: its model, its reference rows and its folder."""
