"""A channel shared by all radios. It needs a global clock, so only the in-memory network uses it."""
