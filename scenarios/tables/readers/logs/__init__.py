"""Incremental reading of logs that are still being written, and rotated."""
