"""Tests that plug-ins work wherever built-ins do, and are loaded only on request."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import swarmsbl
from swarmsbl import extend
from swarmsbl.protocols.plugins.registry import scoped_registrations

ROOT = Path(__file__).parents[2]
GUIDE_TEXT = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
GUIDE_CODE_BLOCKS = re.findall(r"^```python\n(.*?)^```", GUIDE_TEXT, re.M | re.S)
SMALL_OVERRIDES = {"swarm.agents": 4, "basis.grid": 6, "basis.width": 4.0}
GOSSIP_OVERRIDES = SMALL_OVERRIDES | {"consensus.protocol": "gossip", "consensus.options.rounds": 12}
FLAT_FIELD_TEMPLATE = """
    @extend.field("flat")
    def build_flat_field(Height={}):
        return extend.KnownField(((0, 1), (0, 1)), lambda points: np.full(len(points), Height))
"""


@pytest.fixture
def guide_plugin(write_plugin):
    """Write the plug-in examples of docs/extending.md to one file, and return its path."""
    return write_plugin(
        "".join(block for block in GUIDE_CODE_BLOCKS if not block.startswith("# ")), "guide.py"
    )


def test_guide_protocol_survives_loss_and_crash(cli, guide_plugin):
    fault_options = "--set=radio.loss=0.2", "--set=radio.crash=[{agent=1, round=2}]"
    summary = cli(
        "run",
        "sinc",
        "--agents=4",
        "--set=basis.grid=6",
        "--plugin",
        guide_plugin,
        "--protocol=flooding",
        *fault_options,
    ).stdout
    assert "flooding protocol" in summary
    assert "the same bits" in summary
    assert float(re.search(r"sum error (\S+);", summary)[1]) < 1e-14


def test_guide_estimator_field_and_topology_work_together(guide_plugin):
    plugin_names = {"estimator.method": "ridge", "field.name": "ripple", "swarm.topology": "chords"}
    options = {"estimator.options": {"gamma": 2.0}, "field.options.wavelength": 9, "swarm.options.skip": 2}
    result = swarmsbl.run(
        "sinc", SMALL_OVERRIDES | plugin_names | options | {"swarm.agents": 7}, plugins=[guide_plugin]
    )
    assert {(b - a) % 7 for a, b, _ in result.network.links} == {1, 2, 5, 6}
    points, values = result.arrays["reading_points"], result.arrays["reading_values"]
    assert np.std(values - np.cos(2 * np.pi * points[:, 0] / 9)) < 0.1
    Phi = swarmsbl.GridBasis((0, 0), (10, 10), (6, 6), (4, 4), True).design(points)
    ridge = np.linalg.solve(Phi.T @ Phi + result.estimate.noise_std**2 / 2 * np.eye(37), Phi.T @ values)
    np.testing.assert_allclose(result.arrays["weights"][-1], ridge, atol=1e-8)


def test_guide_policy_controls_agent_processes(guide_plugin):
    overrides = {"swarm.agents": 2, "swarm.topology": "ring", "basis.grid": 4, "explore.steps": 3}
    policy = {"explore.policy": "summit", "explore.options.point_count": 1, "explore.reach": "inf"}
    result = swarmsbl.run("explore", overrides | policy, plugins=guide_plugin)
    expected_position = result.arrays["extent"][:, 1] * [0.25, 0.5]
    np.testing.assert_allclose(result.arrays["tracks"][-1], [expected_position, expected_position])


def test_guide_adds_mission_with_one_module_and_registration_per_layer(cli, tmp_path):
    package = tmp_path / "copy/swarmsbl"
    for name in ("agents", "coordinator", "protocols", "scenarios"):
        shutil.copytree(ROOT / name, package / name)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, package)
    modules = [block for block in GUIDE_CODE_BLOCKS if block.startswith("# ")]
    registrations = re.findall(r"^\| `(\S+\.py)` \| `?(.*?)`? \| `(.*)` \|$", GUIDE_TEXT, re.M)
    assert len(modules) == 3
    assert len(registrations) == 9
    for module in modules:
        (package / module.split()[1]).write_text(module)
    for file, target, line in registrations:
        # The line goes before the first lazy import, or the first case or assignment of its target.
        scope = "" if target == "the imports" else rf"^(?:def|class) {target}\(.*?"
        source = (package / file).read_text()
        match = re.search(rf"{scope}^( *)(?:lazy from |case |[A-Z]+ = |\w+: Annotated)", source, re.M | re.S)
        insertion = match[1] + line.replace("\\|", "|") + "\n"
        (package / file).write_text(source[: match.start(1)] + insertion + source[match.start(1) :])
    (tmp_path / "peak.toml").write_text("[field]\n[peak]\n[swarm]\nagents = 3\n")
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    result = json.loads(cli("run", "peak.toml", "--out=out", "--json", env=environment).stdout)
    max_reading = (
        swarmsbl.run("sinc", SMALL_OVERRIDES | {"swarm.agents": 3}, in_memory=True)
        .arrays["reading_values"]
        .max()
    )
    assert (result["kind"], result["estimate"]["details"]) == ("peak", {"height": max_reading})
    cli("report", "out", env=environment)
    assert f"height {max_reading}" in (tmp_path / "out/report.html").read_text()


@pytest.mark.usefixtures("inline_sweeps")
def test_example_protocol_counts_match_over_sockets_in_memory_and_on_dask(gossip_plugin):
    distributed = pytest.importorskip("distributed")

    def run_sweep(**options):
        vary = {"consensus.options.bits": [2, 4, 8]}
        rows = swarmsbl.sweep("sinc", vary, 1, overrides=GOSSIP_OVERRIDES, plugins=[gossip_plugin], **options)
        names = "load.broadcast_bytes", "load.link_bytes", "load.values", "load.messages", "estimate.rmse"
        return [[row[name] for name in names] for row in rows]

    in_memory = run_sweep(jobs=1)
    assert in_memory == run_sweep(jobs=1, in_memory=False)
    settings = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # The worker is a thread, but it runs each job in a new interpreter, which must load the plug-in.
    with distributed.LocalCluster(processes=False, protocol="tcp://", **settings) as cluster:
        assert in_memory == run_sweep(dask=cluster.scheduler_address)
    entry_count = 11 * 11 + 37 + 37 + 2  # of D, the constant's column, c, yᵀy and the count
    packed_bytes = [4 * 12 * -(-entry_count * bits // 8) for bits in (2, 4, 8)]
    assert [row[2] for row in in_memory] == packed_bytes
    header_growth = (in_memory[2][0] - in_memory[1][0]) - (packed_bytes[2] - packed_bytes[1])
    assert 0 <= header_growth <= 2 * 4 * 12  # larger messages have longer length fields


def test_approximate_protocol_reports_accuracy_per_agent(gossip_plugin, tmp_path):
    from swarmsbl.scenarios.loader import load_scenario
    from swarmsbl.scenarios.plan import build_plan

    result = swarmsbl.run(
        "sinc", GOSSIP_OVERRIDES | {"consensus.options.rounds": 6}, plugins=gossip_plugin, in_memory=True
    )
    points, truth, _ = build_plan(load_scenario("sinc", SMALL_OVERRIDES)).world.sample_validation_set()
    Phi = swarmsbl.GridBasis((-10, -10), (10, 10), (6, 6), (4, 4), True).design(points)
    expected_rmse = np.sqrt(np.mean((result.arrays["weights"] @ Phi.T - truth) ** 2, axis=1))
    np.testing.assert_allclose([agent.rmse for agent in result.agents], expected_rmse, rtol=1e-9)
    assert len(set(expected_rmse)) == 4
    assert result.estimate.rmse == result.agents[0].rmse
    assert max(agent.sum_error for agent in result.agents) == result.check.sum_error > 1e-6
    (warning,) = result.warnings
    assert "'gossip'" in warning
    assert "cancel" not in warning


def test_cancellation_between_agents_is_named_in_warning():
    rng = np.random.default_rng(0)
    Phi, y = rng.normal(size=(20, 3)), rng.normal(size=20)
    files = [(Phi, y), (Phi, -y / 3), (Phi, -2 * y / 3 + 1e-12), (Phi[:1], [0])]
    result = swarmsbl.run({"matrices": {"files": files}}, {"consensus.protocol": "average"}, in_memory=True)
    assert "the shares nearly cancel" in result.warnings[0]


def test_example_estimator_selects_requested_basis_count(cli):
    options = "--plugin", ROOT / "examples/greedy_estimator.py", "--set=estimator.method=greedy"
    result = json.loads(
        cli(
            "run",
            "sinc",
            "--agents=3",
            "--set=field.readings=30",
            *options,
            "--set=estimator.options.bases=40",
            "--json",
        ).stdout
    )
    assert result["estimate"]["nonzeros"] == result["estimate"]["details"]["steps"] == 40
    assert result["estimate"]["nmse"] < 0.3
    assert result["check"]["central_gap"] < 1e-9


def test_compare_and_sweep_pass_options_only_to_matching_protocol(cli, gossip_plugin):
    options = "--agents=3", "--set=basis.grid=5", "--set=consensus.options.rounds=7", "--no-report", "--json"
    process = cli(
        "compare",
        "sinc",
        "--plugin",
        gossip_plugin,
        "--in-memory",
        "--set=consensus.payload=compact",
        "--set=consensus.tolerance=1e-3",
        "--set=consensus.trace_fits=0",
        *options,
    )
    rounds = {
        run["scenario"]["consensus"]["protocol"]: run["load"]["rounds"] for run in json.loads(process.stdout)
    }
    assert list(rounds) == ["tree", "average", "chebyshev", "push-sum", "pairwise", "choco", "gossip"]
    assert rounds["gossip"] == 7
    vary = "--vary=consensus.protocol=tree,gossip", "--runs=1", "--jobs=1"
    tree, gossip = json.loads(cli("sweep", "sinc", "--plugin", gossip_plugin, *vary, *options).stdout)[
        "settings"
    ]
    assert (tree["failed"], gossip["results"]["load.rounds"]["mean"]) == (0, 7)


def test_unknown_plugin_or_option_is_rejected_with_hint(gossip_plugin):
    swarmsbl.run("sinc", GOSSIP_OVERRIDES, plugins=[gossip_plugin], in_memory=True)
    for key in ("consensus.protocol", "estimator.method", "field.name", "swarm.topology", "explore.policy"):
        with pytest.raises(swarmsbl.BadInput, match="--plugin"):
            swarmsbl.run("explore" if "policy" in key else "sinc", {key: "gossip"})
    for overrides, message in [
        (GOSSIP_OVERRIDES | {"consensus.options.bitz": 4}, "no option 'bitz'. Did you mean 'bits'"),
        (GOSSIP_OVERRIDES | {"consensus.options.bits": 1}, "2 to 8 bits"),
        (GOSSIP_OVERRIDES | {"consensus.options.bits": object()}, "must be a number"),
        ({"consensus.options.bits": 4}, "names no plug-in"),
        ({"estimator.options.bits": 4}, "It takes none"),
        ({"consensus.options": 4}, "is a table"),
    ]:
        with pytest.raises(swarmsbl.BadInput, match=message):
            swarmsbl.run("sinc", overrides, plugins=[gossip_plugin], in_memory=True)
    with pytest.raises(swarmsbl.BadInput, match="neither a file nor a module"):
        swarmsbl.run("sinc", plugins=["no_such_plugin"])


@pytest.mark.usefixtures("inline_sweeps")
def test_saved_results_never_load_plugin_code(cli, write_plugin, tmp_path):
    file = write_plugin(FLAT_FIELD_TEMPLATE.format(2.0) + '    open(__file__ + ".ran", "a").write("x")\n')
    options = "--agents=2", "--set=basis.grid=3", "--set=field.name=flat", "--plugin=custom.py", "--in-memory"
    cli("run", "sinc", *options, "--out=run")
    cli("sweep", "sinc", *options, "--out=sweep", "--runs=1", "--no-report", "--jobs=1")
    Path(f"{file}.ran").unlink()
    assert not any(b"custom" in saved.read_bytes() for saved in tmp_path.glob("*/*.*") if saved.is_file())
    assert "--plugin" in cli("run", "run/rerun.toml", status=2).stderr
    cli("report", "run")
    assert (tmp_path / "run/figures/truth.png").is_file()
    assert not Path(f"{file}.ran").exists()


@pytest.mark.usefixtures("inline_sweeps")
def test_edited_plugin_is_reloaded_and_sweep_rejects_it(write_plugin, tmp_path):
    def get_mean_reading(**options):
        overrides = SMALL_OVERRIDES | {"field.name": "flat", "field.snr_db": 80} | options
        result = swarmsbl.run("sinc", overrides, plugins=file, in_memory=True)
        return result.arrays["reading_values"].mean().round(2)

    def run_sweep():
        swarmsbl.sweep(
            "sinc",
            {"field.name": ["flat"]},
            1,
            overrides=SMALL_OVERRIDES,
            plugins=file,
            out=tmp_path / "out",
            jobs=1,
        )

    file = write_plugin(FLAT_FIELD_TEMPLATE.format(2.0))
    assert (get_mean_reading(), get_mean_reading(**{"FIELD.options.Height": 7})) == (2, 7)
    run_sweep()
    write_plugin(FLAT_FIELD_TEMPLATE.format(3.0))
    assert get_mean_reading() == 3
    with pytest.raises(swarmsbl.BadInput, match="checksum of the field 'flat'"):
        run_sweep()


def test_plugin_loads_from_module_package_and_entry_point(cli, gossip_plugin, tmp_path):
    site = tmp_path / "site"
    (site / "rovers").mkdir(parents=True)
    shutil.copy(gossip_plugin, site / "rovers/gossip.py")
    (site / "rovers/__init__.py").write_text("from . import gossip\nprint('loaded')\n")
    arguments = "run", "sinc", "--agents=3", "--set=basis.grid=4", "--protocol=gossip"
    assert "gossip protocol" in cli(*arguments, "--plugin=site/rovers").stdout

    # A script's directory is on its own `sys.path`, but not on that of its agents.
    script = "import swarmsbl, rovers; print(swarmsbl.run('sinc', %r, plugins=['rovers']).status)"
    (site / "script.py").write_text(script % GOSSIP_OVERRIDES)
    assert subprocess.check_output([sys.executable, site / "script.py"], text=True) == "loaded\nok\n"

    (site / "rovers-1.dist-info").mkdir()
    (site / "rovers-1.dist-info/METADATA").write_text("Name: rovers\nVersion: 1\n")
    (site / "rovers-1.dist-info/entry_points.txt").write_text("[swarmsbl.plugins]\nrovers = rovers.gossip\n")
    assert "gossip protocol" in cli(*arguments, env=os.environ | {"PYTHONPATH": str(site)}).stdout


def test_notebook_plugin_runs_only_in_registering_process():
    token = scoped_registrations.set({})  # so that it does not outlive the test
    try:
        extend.protocol("Cell")(type("Cell", (extend.Tree,), {"__module__": "__main__"}))
        overrides = SMALL_OVERRIDES | {"consensus.protocol": "cell"}
        assert swarmsbl.run("sinc", overrides, in_memory=True).check.sum_error < 1e-15
        assert swarmsbl.sweep("sinc", runs=1, overrides=overrides)[0]["status"] == "ok"
        with pytest.raises(swarmsbl.BadInput, match=r"known only to this process.*in_memory=True"):
            swarmsbl.run("sinc", overrides)
        with pytest.raises(ValueError, match="is a built-in"):
            extend.protocol("tree")(lambda place: None)
    finally:
        scoped_registrations.reset(token)
