"""Gram matrices and their factorizations."""
