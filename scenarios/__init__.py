"""The inputs of a run: settings, fields, topologies and data files."""
