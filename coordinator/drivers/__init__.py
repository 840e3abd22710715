"""The two drivers that execute a plan: over sockets, and in memory."""
