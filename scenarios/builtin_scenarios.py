"""The scenarios that ship with the package. The first line of each file is its description."""

from pathlib import Path


def list_builtin_scenarios() -> dict[str, Path]:
    """Return the path of each built-in scenario by name, in alphabetical order."""
    return {path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.toml"))}
