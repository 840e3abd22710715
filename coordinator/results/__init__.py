"""A run's result: its fields, its files and its text summary."""
