"""How a swarm selects the model of its map. `selection` is the entry point."""
