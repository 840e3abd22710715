"""Validates `privacy.epsilon`: a run is rejected unless ε covers everything that its agents agree on."""

from math import prod
from pathlib import Path
from typing import Any

from ..agents.missions.field import MapField
from ..agents.model_selection.config import MAX_BASIS_COUNT
from ..agents.model_selection.private_sums import PublicGrid
from .config.schema import Scenario
from .errors import BadInput
from .plugin_specs import get_plugin_specs
from .worlds.world import World

_LOCAL_ESTIMATORS = ("fmlm", "r-ard")
"""The estimators that use only the global sum."""
_MIN_VALUE_RANGE = 1e-100  # so that variances, which scale with its square, do not underflow


def validate_privacy_keys(scenario: Scenario) -> None:
    """Raise `BadInput` if `scenario` sets `privacy.epsilon` without the public settings that it needs."""
    privacy, basis = scenario.privacy, scenario.basis
    if privacy.value_range and privacy.value_range[1] - privacy.value_range[0] < _MIN_VALUE_RANGE:
        raise BadInput(
            f"privacy.value_range must be [min, max], at least {_MIN_VALUE_RANGE:g} apart, "
            f"but is {list(privacy.value_range)}."
        )
    if privacy.epsilon is None:
        return
    if scenario.explore or scenario.patrol or scenario.replay:
        raise BadInput("privacy.epsilon needs masked sums, and robots that explore or map live send none.")
    if not (scenario.field or scenario.survey):
        raise BadInput("privacy.epsilon covers only maps of a [field] or a [survey].")
    required_settings = {
        "privacy.value_range": privacy.value_range,
        "basis.region": basis.region,
        "basis.width": basis.width,
    }
    if missing_keys := [key for key, value in required_settings.items() if value is None]:
        raise BadInput(
            f"privacy.epsilon needs {' and '.join(missing_keys)}, because the cells and the range of values "
            "must not depend on the readings."
        )
    if basis.cells:
        raise BadInput("Under privacy.epsilon the cells are basis.width across. Omit basis.cells.")
    survey = scenario.survey
    if survey and survey.test and Path(survey.test).resolve() in map(Path.resolve, map(Path, survey.files)):
        raise BadInput(
            "privacy.epsilon does not cover the score on survey.test, which is also one of survey.files."
        )
    if survey and survey.holdout:
        raise BadInput(
            "privacy.epsilon does not cover the score on survey.holdout. Give public readings as survey.test."
        )


def validate_private_run(requested: Scenario, resolved: Scenario, world: World[Any]) -> None:
    """Raise `BadInput` if `privacy.epsilon` is set and the run does not meet its requirements.

    `resolved` is the `requested` scenario with the defaults that `world` has inferred. For a valid private
    run, this sets `world.message_value_count`.
    """
    if resolved.privacy.epsilon is None:
        return
    consensus, specs = resolved.consensus, get_plugin_specs(resolved)
    assert isinstance(world.task, MapField)
    estimator = world.task.estimator.plugin_spec
    is_local = estimator.is_builtin and estimator.name in _LOCAL_ESTIMATORS
    requirements = {
        "privacy.secure_aggregation = true": resolved.privacy.secure_aggregation,
        f"the tree protocol, whose sums are masked, not {consensus.protocol}": consensus.protocol == "tree"
        and specs["consensus"].is_builtin,
        f'consensus.payload = "cells", not "{consensus.payload}"': consensus.payload == "cells",
        "at least two agents, since the sums of one are not masked": world.agent_count > 1,
        f"the estimator fmlm or r-ard, since {estimator.name} may send more than the noisy sum": is_local,
        'consensus.rounding = "auto", since its sum has fixed steps': consensus.rounding == "auto",
        "survey.centre for positions in degrees, since the default is the readings' mean": not (
            requested.survey and resolved.survey and resolved.survey.centre and not requested.survey.centre
        ),
    }
    for requirement, is_met in requirements.items():
        if not is_met:
            raise BadInput(f"privacy.epsilon needs {requirement}.")
    if (cell_count := prod(PublicGrid.from_config(world.task.config).shape)) > MAX_BASIS_COUNT:
        raise BadInput(
            "privacy.epsilon adds noise to every cell of basis.region, and their count exceeds the limit "
            f"of {MAX_BASIS_COUNT:,}. Set a larger basis.width."
        )
    world.message_value_count = 2 * cell_count
