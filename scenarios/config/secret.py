"""The swarm's shared secret: a file of 32 random bytes in hexadecimal. No message quotes its content."""

import os
import re
import secrets
from pathlib import Path

from ..errors import BadInput
from ..files import decode_text

SECRET_BYTES = 32
_SECRET_PATTERN = re.compile(rf"[0-9a-fA-F]{{{2 * SECRET_BYTES}}}")


def write_secret(path: Path) -> None:
    """Write a new random secret to `path`, which must not exist. The file is created with mode 0600."""
    try:
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            print(secrets.token_hex(SECRET_BYTES), file=file)
    except FileExistsError:
        raise BadInput(f"{path} exists already. Delete it first, or pass --keep to reuse it.") from None
    except OSError as error:
        raise BadInput(f"The secret cannot be written to {path}: {error.strerror}.") from None


def read_secret(path: Path | None) -> bytes | None:
    """Return the secret stored at `path`, or None if `path` is None."""
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            text = decode_text(file.read(1024)).strip()
    except OSError as error:
        if _SECRET_PATTERN.fullmatch(str(path)):
            raise BadInput("--secret-file takes the name of a file, not the secret itself.") from None
        raise BadInput(f"The secret cannot be read from {path}: {error.strerror}.") from None
    # Passwords are rejected: one recorded handshake would allow an offline dictionary attack.
    if not _SECRET_PATTERN.fullmatch(text):
        raise BadInput(
            f"{path} does not hold a secret, which is {2 * SECRET_BYTES} hexadecimal digits. "
            "Make one with `swarmsbl secret FILE`."
        )
    return bytes.fromhex(text)
