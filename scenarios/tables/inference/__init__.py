"""Inference of column roles, units, times and invalid rows."""
