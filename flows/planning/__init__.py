"""From a suite to its steps. It needs no Prefect."""
