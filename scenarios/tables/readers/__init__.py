"""Readers that turn a parsed table into a survey, samples, matrices or links."""
