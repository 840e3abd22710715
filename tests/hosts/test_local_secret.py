"""Tests of the secret that is used without `--secret-file`."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import swarmsbl
from swarmsbl.agents.messaging import local_secret
from swarmsbl.agents.messaging.local_secret import load_user_secret
from swarmsbl.agents.messaging.sockets import SecretRequiredError, SocketFactory


@pytest.fixture
def secret_paths(tmp_path, monkeypatch):
    """Return the secret's path in a temporary home, and its fallback path."""
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(local_secret, "SHARED_DIRECTORIES", (tmp_path,))
    return tmp_path / "home/.local/state/swarmsbl/local.secret", tmp_path / f"swarmsbl-{os.geteuid()}.secret"


def test_concurrent_first_uses_create_one_private_file(secret_paths):
    with ThreadPoolExecutor(8) as pool:
        (secret,) = set(pool.map(lambda _: load_user_secret(), range(8)))
    (path,) = secret_paths[0].parent.iterdir()
    assert path.read_text().strip() == secret.hex()
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("problem", ["unusable home", "readable by others", "truncated"])
def test_unusable_secret_file_falls_back_to_shared_directory(secret_paths, tmp_path, problem):
    if problem == "unusable home":
        (tmp_path / "home").touch()
    else:
        load_user_secret()
        secret_paths[0].write_text("ab") if problem == "truncated" else secret_paths[0].chmod(0o644)
    assert load_user_secret().hex() == load_user_secret().hex() == secret_paths[1].read_text().strip()


def test_secret_is_per_process_if_no_file_is_usable(secret_paths, tmp_path):
    (tmp_path / "home").touch()
    secret_paths[1].write_text("00" * 32)
    secret_paths[1].chmod(0o666)
    assert load_user_secret() == load_user_secret() != bytes(32)


def test_user_secret_permits_only_loopback():
    sockets = SocketFactory(None)
    with pytest.raises(SecretRequiredError):
        sockets.validate_host("192.0.2.1")
    sockets.close(0)


def test_local_run_needs_no_secret_file(secret_paths):
    swarmsbl.run("sinc", overrides={"swarm.agents": 2})
    assert not any(path.exists() for path in secret_paths)
