import gc
import os
from contextlib import ExitStack

import pytest

# Must be set before NumPy is imported. The tests run in parallel, and each agent uses one BLAS thread.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
    os.environ[name] = "1"

import shortcuts  # noqa: E402
from cli_process import run_command  # noqa: E402
from hypothesis import settings  # noqa: E402

from swarmsbl.agents.runtime.system import configure_malloc  # noqa: E402
from swarmsbl.coordinator.drivers.launcher import ensure_fork_server  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # at the default, garbage collection takes 3% of the tests' time
configure_malloc()  # as in the agents


@pytest.fixture(scope="session", autouse=True)
def isolate_user_secret(tmp_path_factory):
    """Keep the per-user secret of the tests out of the developer's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state_home"))


@pytest.fixture(scope="session")
def session_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(autouse=True)
def share_fork_server(session_stack):
    """Fork the agents of all library runs from one server, and start another if a test has killed it."""
    session_stack.enter_context(ensure_fork_server())


@pytest.fixture
def apply_shortcut(monkeypatch):
    """Yield a function that applies one of `shortcuts` for this test, and to the commands that it forks."""

    def apply_and_record(shortcut):
        shortcut(monkeypatch)
        shortcuts.active_shortcuts.append(shortcut)

    yield apply_and_record
    shortcuts.active_shortcuts.clear()


@pytest.fixture(autouse=True)
def draft_figures(request, apply_shortcut):
    if not any(map(request.node.get_closest_marker, ("full_figures", "browser"))):
        apply_shortcut(shortcuts.use_draft_figures)


@pytest.fixture
def coarse_map_gap(apply_shortcut):
    """For tests that assert nothing about the gap. It saves a quarter of a small map's run time."""
    apply_shortcut(shortcuts.use_coarse_map_gap)


@pytest.fixture
def inline_sweeps(apply_shortcut):
    apply_shortcut(shortcuts.use_inline_sweeps)


@pytest.fixture
def cli(tmp_path):
    """Return a function that runs `swarmsbl` in `tmp_path` and returns the completed process."""

    def run_cli(*arguments, status=0, **options):
        process = run_command(list(map(str, arguments)), tmp_path, **options)
        assert "Traceback" not in process.stderr, process.stderr
        assert process.returncode == status, process.stderr
        return process

    return run_cli
