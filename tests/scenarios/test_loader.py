import math
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmsbl import BadInput
from swarmsbl.scenarios.builtin_scenarios import list_builtin_scenarios
from swarmsbl.scenarios.config.serialization import to_jsonable, to_toml
from swarmsbl.scenarios.loader import _get_scenario_keys, load_scenario, parse_value
from swarmsbl.scenarios.plan import build_plan


@pytest.mark.parametrize("name", list_builtin_scenarios())
def test_resolved_builtin_scenario_round_trips(name, tmp_path):
    resolved = build_plan(load_scenario(name)).scenario
    (tmp_path / "resolved.toml").write_text(to_toml(to_jsonable(resolved)))
    assert load_scenario(tmp_path / "resolved.toml") == load_scenario(to_jsonable(resolved)) == resolved


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"swarm.agnets": 3}, "Did you mean 'swarm.agents'"),
        ({"loss": 0.1}, "Did you mean 'radio.loss'"),
        ({"swarm": 3}, "swarm is a table"),
        ({"swarm.agents": "ten"}, "swarm.agents = 'ten': expected an integer"),
        ({"swarm.agents": 0}, "swarm.agents = 0"),
        ({"swarm.agents": 2001}, "<= 2000"),
        ({"swarm.topology": "rign"}, "Did you mean 'ring'"),
        ({"radio.loss": 1}, "radio.loss = 1"),
        ({"radio.loss": math.nan}, "radio.loss = nan"),
        ({"radio.crash": [{"agent": 10, "round": 1}]}, "agents are 0 to 9"),
        ({"radio.crash": [{"agent": 1}]}, "round"),
        ({"radio.crash": [{"agent": k, "round": 1} for k in range(10)]}, "every agent"),
        ({"radio.delay_ms": 20_000}, "deadline_s must be at least"),
        ({"field.name": "sinus"}, "Did you mean 'sinc'"),
        ({"field.readings": 20_000_000}, "exceed the limit"),
        ({"survey.value": "rain"}, r"\[field\] and \[survey\]"),
        ({"basis.grid": [1000, 1000]}, "1,000,000 bases"),
        ({"basis.grid": [100, 100], "consensus.payload": "dense"}, "Each message would take 400 MB"),
        ({"basis.grid": [80, 80], "consensus.payload": "dense", "swarm.agents": 2000}, "GB of memory"),
        ({"basis.region": [[1, 0], [0, 1]]}, "basis.region"),
        ({"estimator.method": "block-precision"}, "there is no estimator 'block-precision'"),
        ({"estimator.noise_std": 0}, "estimator.noise_std"),
        ({"consensus.protocol": "tre"}, "Did you mean 'tree'"),
        ({"consensus.protocol": "tree", "swarm.topology": "directed-ring"}, "Use push-sum"),
    ],
)
def test_invalid_override_error_names_cause(overrides, message):
    with pytest.raises(BadInput, match=message):
        build_plan(load_scenario("sinc", overrides))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "has none"),
        (b"[field\n", "line 1"),
        (b"\xff\xfe[\x00", "not a TOML scenario"),
        (b"seed = " + b"[" * 5000, "nested too deeply"),
        (b"#" * 1_000_001, "at most 1,000,000 bytes"),
        (b"[survey]\nfiles = 'absent.csv'", "no file .*absent.csv"),
        (b"[matrices]", "matrices.files is missing"),
        (b"[survey]\n[explore]", r"needs a \[field\]"),
    ],
    ids=range(8),
)
def test_invalid_scenario_file_is_rejected(text, message, tmp_path):
    (tmp_path / "bad.toml").write_bytes(text)
    with pytest.raises(BadInput, match=message):
        build_plan(load_scenario(tmp_path / "bad.toml"))


def test_bom_crlf_and_letter_case_are_normalized(tmp_path):
    text = '\ufeff[Field]\r\nName = "Lab"\r\n\r\n[SWARM]\r\ntopology = "Star"\r\n[basis]\r\ngrid = 4\r\n'
    (tmp_path / "typed.toml").write_text(text, encoding="utf-8", newline="")
    expected = {"field": {"name": "lab"}, "swarm": {"topology": "star"}, "basis": {"grid": [4, 4]}}
    assert load_scenario(tmp_path / "typed.toml") == load_scenario(expected)


def test_paths_are_file_relative_and_naturally_sorted(tmp_path):
    for agent in (10, 2, 1):
        (tmp_path / f"agent_{agent}.npz").touch()
    (tmp_path / "scenario.toml").write_text("[matrices]\nfiles = 'agent_*.npz'")
    assert load_scenario(tmp_path / "scenario.toml").matrices.files == tuple(
        str(tmp_path / f"agent_{agent}.npz") for agent in (1, 2, 10)
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [("3", 3), ("250e3", 250e3), ("inf", math.inf), ("ring", "ring"), ("[1, 2]", [1, 2]), ("a b", "a b")],
)
def test_parse_value_accepts_toml_or_unquoted_string(text, value):
    assert parse_value(text) == value


CHARACTERS = st.characters(exclude_categories=["Cs"])  # the default set, without its 1.6 s scan of UTF-8
SETTING_VALUES = st.recursive(
    st.one_of(st.booleans(), st.integers(), st.floats(), st.text(CHARACTERS, max_size=6), st.dates()),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(CHARACTERS, max_size=5), inner, max_size=2)
    ),
    max_leaves=5,
)


@settings(max_examples=250)
@given(
    st.dictionaries(
        st.sampled_from(sorted(_get_scenario_keys())) | st.text(CHARACTERS, max_size=8),
        SETTING_VALUES,
        max_size=3,
    )
)
def test_arbitrary_overrides_round_trip_or_are_rejected(overrides):
    try:
        scenario = load_scenario("sinc", overrides)
    except BadInput:
        return
    assert load_scenario(tomllib.loads(to_toml(to_jsonable(scenario)))) == scenario


@settings(max_examples=200)
@given(st.integers(0, 1500), st.integers(0, 20), st.binary(max_size=4))
def test_corrupt_file_loads_or_is_rejected(tmp_path_factory, offset, deleted_count, inserted_bytes):
    text = list_builtin_scenarios()["sinc"].read_bytes()
    file = tmp_path_factory.getbasetemp() / "corrupt.toml"
    file.write_bytes(text[:offset] + inserted_bytes + text[offset + deleted_count :])
    try:
        assert load_scenario(file).field
    except BadInput as error:
        assert "\n" not in str(error)
