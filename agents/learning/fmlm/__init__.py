"""Fast marginal likelihood maximisation. The entry point is `solve.fmlm`."""
