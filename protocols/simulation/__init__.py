"""The in-memory network on a virtual clock, with fault injection."""
