"""The I/O-free state machine that runs a mission over the link layer."""
