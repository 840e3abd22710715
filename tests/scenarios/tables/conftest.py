import pytest


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    """Return a function that writes text or bytes verbatim. It is module-scoped for use in property tests."""
    directory = tmp_path_factory.mktemp("tables")

    def write_content(content, name="table.csv"):
        path = directory / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content
