"""Starts a swarm, collects its results and reports them. It takes no part in consensus."""
