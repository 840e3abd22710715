"""One module per data source. Each builds the agents' task and local data from a scenario."""
