"""A node of a live swarm: its readings, tiles, fitted map, state directory and sockets."""
