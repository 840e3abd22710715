"""The scenario schema, its validation and its serialization."""
