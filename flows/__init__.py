"""Plans the grid, submits it and collects the results."""
