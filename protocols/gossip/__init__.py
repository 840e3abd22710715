"""Anti-entropy replication of tiles between the nodes of a live swarm, on any topology. See docs/live.md."""
