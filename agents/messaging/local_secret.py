"""The secret that keeps other users of a machine out of a swarm that was given no secret file."""

import os
import secrets
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

_SECRET_BYTES = 32
SHARED_DIRECTORIES = (Path("/tmp"), Path("/dev/shm"))
"""Used without a writable home. `TMPDIR` is ignored, since it may differ between two terminals."""


class LocalSecret(bytes):
    """A secret that stays on this machine. It permits only loopback addresses, and changes no byte count."""


def generate_local_secret() -> LocalSecret:
    """Return a new random secret."""
    return LocalSecret(secrets.token_bytes(_SECRET_BYTES))


def load_user_secret() -> LocalSecret:
    """Return this user's secret, which is created on first use.

    If no private file can be stored anywhere, the secret is valid within this process only.
    """
    for path in _list_secret_paths():
        with suppress(OSError, ValueError):
            if not path.exists():
                _create_secret_file(path)
            return _read_private_file(path)
    return _get_process_secret()


def _list_secret_paths() -> list[Path]:
    """Return the possible paths of the user's secret, in order of preference."""
    state_home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    paths = [directory / f"swarmsbl-{os.geteuid()}.secret" for directory in SHARED_DIRECTORIES]
    return [state_home / "swarmsbl" / "local.secret", *paths] if state_home.is_absolute() else paths


def _create_secret_file(path: Path) -> None:
    """Create `path` atomically with mode 0600. Of several concurrent processes, the first one wins."""
    existing_parent = next(parent for parent in path.parents if parent.exists())
    # Under `sudo -E`, this would leave root's directories in the user's home.
    if path.parent not in SHARED_DIRECTORIES and existing_parent.stat().st_uid != os.geteuid():
        raise PermissionError(f"{existing_parent} belongs to another user")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
    try:
        with open(temporary_path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            print(generate_local_secret().hex(), file=file, flush=True)
            os.fsync(file.fileno())
        with suppress(FileExistsError):
            path.hardlink_to(temporary_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _read_private_file(path: Path) -> LocalSecret:
    """Return the secret in `path`. Raise `ValueError` if it is malformed, or another user may know it."""
    with open(path, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        metadata = os.fstat(file.fileno())
        if not stat.S_ISREG(metadata.st_mode) or metadata.st_uid != os.geteuid() or metadata.st_mode & 0o077:
            raise ValueError(f"{path} is not a private file")
        secret = LocalSecret.fromhex(file.read(1024))
    if len(secret) != _SECRET_BYTES:
        raise ValueError(f"{path} does not hold {_SECRET_BYTES} bytes")
    return secret


_get_process_secret = cache(generate_local_secret)
