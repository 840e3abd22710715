"""Parsing of user-supplied tables, with auto-detection of format and layout."""
