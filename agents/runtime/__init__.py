"""The agent process: its event loop, its sockets and its control channel to the coordinator."""
