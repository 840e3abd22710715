"""Distributed sparse Bayesian learning for robot swarms. Imports are lazy, to keep start-up fast."""

from importlib.util import find_spec as _find_spec
lazy from importlib import import_module as _import_module
lazy from importlib.metadata import version as _version

lazy import swarmsbl.extend as extend
lazy from swarmsbl.agents.learning.basis import GridBasis
lazy from swarmsbl.agents.learning.fmlm.solve import fmlm
lazy from swarmsbl.agents.learning.moments import Moments
lazy from swarmsbl.agents.learning.posterior import Posterior
lazy from swarmsbl.agents.learning.precision.fit import block_precision
lazy from swarmsbl.agents.learning.ridge import fit_ridge
lazy from swarmsbl.agents.learning.statistics import Statistics
lazy from swarmsbl.coordinator.library import compare, learn_graph, map_survey, sweep
lazy from swarmsbl.coordinator.report.saved import write_report
lazy from swarmsbl.coordinator.result_loader import open_result
lazy from swarmsbl.coordinator.results.result import Result
lazy from swarmsbl.coordinator.run import run
lazy from swarmsbl.node import Node
lazy from swarmsbl.protocols.core.errors import PluginFault
lazy from swarmsbl.scenarios.errors import BadInput
lazy from swarmsbl.scenarios.planted import plant

__all__ = [
    "BadInput",
    "GridBasis",
    "Moments",
    "Node",
    "PluginFault",
    "Posterior",
    "Result",
    "Statistics",
    "block_precision",
    "compare",
    "extend",
    "fit_ridge",
    "fmlm",
    "learn_graph",
    "map_survey",
    "open_result",
    "plant",
    "run",
    "sweep",
    "write_report",
]

if _find_spec("sklearn"):  # `help` and `import *` resolve every name, so they must not see it otherwise
    lazy from swarmsbl.regressor import FMLMRegressor

    __all__ += ["FMLMRegressor"]


def __getattr__(name: str) -> object:
    """Return `__version__`. Without scikit-learn, `FMLMRegressor` raises an `ImportError` that says so."""
    if name == "FMLMRegressor":
        return _import_module("swarmsbl.regressor").FMLMRegressor
    if name == "__version__":
        return _version("swarmsbl")
    raise AttributeError(f"module 'swarmsbl' has no attribute {name!r}")
