"""Renders a self-contained HTML report from a saved run, comparison or sweep."""
