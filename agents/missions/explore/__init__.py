"""Robots that choose where to measure. `mission` is the entry point."""
