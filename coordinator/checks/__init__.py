"""Accuracy checks, with one module per mission kind."""
