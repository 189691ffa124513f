"""Local Prefect and MLflow servers, and what keeps them from outliving the command that started them."""
