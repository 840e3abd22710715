"""File format parsers, which convert bytes to rows of cells."""
