"""Secure aggregation: pairwise masks that cancel in a sum, and the fixed-point sums that carry floats."""
