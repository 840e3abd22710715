"""The plug-ins that a scenario selects, each with its options."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..agents.missions.estimators import ESTIMATORS
from ..protocols.plugins.registry import PROTOCOLS
from ..protocols.plugins.spec import PluginSpec
from .config.schema import Scenario
from .errors import BadInput
from .fields import FIELDS
from .topologies import TOPOLOGIES
lazy from ..agents.missions.explore.policies import POLICIES


def get_plugin_specs(scenario: Scenario) -> dict[str, PluginSpec]:
    """Return the plug-in specs of `scenario` by table, omitting those that are unset or read from a file."""
    registries = [PROTOCOLS, ESTIMATORS, FIELDS, TOPOLOGIES]
    if scenario.explore:
        registries.append(POLICIES)
    specs = {}
    for registry in registries:
        table, _, key = registry.key.partition(".")
        if (settings := getattr(scenario, table)) and (name := getattr(settings, key)):
            specs[table] = PluginSpec(registry, name, settings.options)
    if scenario.field and scenario.field.file:
        del specs["field"]
    if scenario.swarm.has_edge_list:
        del specs["swarm"]
    if scenario.samples or scenario.planted:
        specs.pop("estimator", None)  # a vector network's estimator is not a plug-in
    return specs


def validate_options_have_plugins(scenario: Scenario) -> None:
    """Raise `BadInput` if a table of `scenario` has options but selects no plug-in."""
    for table in set(Scenario.__struct_fields__) - get_plugin_specs(scenario).keys():
        if options := getattr(getattr(scenario, table), "options", None):
            raise BadInput(f"{table}.options has {', '.join(options)}, but [{table}] names no plug-in.")


def distribute_plugin_options(scenarios: Sequence[Scenario]) -> list[Scenario]:
    """Return `scenarios`, each without the options that only another scenario's plug-in accepts.

    An option that no plug-in accepts is retained, so that validation rejects it.
    """
    specs_by_scenario = [
        {table: spec for table, spec in get_plugin_specs(scenario).items() if spec.name in spec.registry}
        for scenario in scenarios
    ]
    accepted_options = {
        (table, option)
        for specs in specs_by_scenario
        for table, spec in specs.items()
        for option in filter(spec.accepts_option, spec.options)
    }
    filtered_scenarios = []
    for scenario, specs in zip(scenarios, specs_by_scenario, strict=True):
        for table, spec in specs.items():
            retained_options = {
                option: value
                for option, value in spec.options.items()
                if spec.accepts_option(option) or (table, option) not in accepted_options
            }
            scenario = replace(
                scenario, **{table: replace(getattr(scenario, table), options=retained_options)}
            )
        filtered_scenarios.append(scenario)
    return filtered_scenarios
