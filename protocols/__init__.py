"""Consensus, gossip and link-layer protocols. This package uses no sockets, clocks, threads or files."""
