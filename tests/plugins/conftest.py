from pathlib import Path
from textwrap import dedent

import pytest


@pytest.fixture
def gossip_plugin():
    """Return the path of the example protocol."""
    return str(Path(__file__).parents[2] / "examples/quantised_gossip.py")


@pytest.fixture
def write_plugin(tmp_path):
    """Return a function that writes the plug-in `source` to the file `name`, and returns its path."""

    def write(source, name="custom.py"):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True)
        file.write_text("import numpy as np\nfrom swarmsbl import extend\n" + dedent(source))
        return file

    return write
