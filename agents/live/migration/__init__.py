"""Reads state directories of format 1, which held Gaussian tiles, and converts them to cells."""
