from .. import options
lazy from ..console import run_and_exit


def run_command(
    scenario: options.ScenarioName,
    *,
    run_options: options.RunOptions,
    out: options.Out = None,
    report: options.OptionalReport = None,
    in_memory: options.InMemory = False,
) -> None:
    """Run a scenario, with one process per agent.

    \b
    Examples:
      swarmsbl run sinc
      swarmsbl run terrain --agents 20 --report
      swarmsbl run sinc --protocol average --set consensus.payload=dense
      swarmsbl run sinc --set radio.loss=0.1 --set radio.bits_per_second=250e3
      swarmsbl run sinc --set 'radio.crash=[{agent=3, round=2}]'
    """
    run_and_exit(scenario, scenario, run_options, out, report, in_memory)
