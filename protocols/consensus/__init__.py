"""The built-in consensus protocols and their shared components."""
