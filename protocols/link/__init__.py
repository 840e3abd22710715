"""The link layer: wire format, fragmentation, retransmission, traffic counting and the simulated radio."""
