"""Codecs for integers, tables and collective payloads."""
