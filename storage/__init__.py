"""The store: artifacts, result tables, SQL views and the MLflow mirror."""
