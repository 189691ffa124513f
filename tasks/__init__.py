"""One step type and one thin Prefect task per stage. References go in, artifacts come out."""
