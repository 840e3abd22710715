"""ZeroMQ sockets, shared by batch agents and live nodes."""
