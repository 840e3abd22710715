"""The estimators. They depend only on NumPy and SciPy, and not on the swarm's protocols."""

from .numpy_tools import defer_numpy_tools

defer_numpy_tools()
