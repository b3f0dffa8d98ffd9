"""Fixtures shared by all tests, and the order of the files."""

import pytest

from harness import Workspace


def pytest_collection_modifyitems(items):
    """A file runs in one process. The compiler's are short, so with them last no process ends long alone."""
    items.sort(key=lambda item: item.path.parent.parent.name == "compiler")


@pytest.fixture
def workspace(tmp_path):
    """An empty workspace with a cache of its own."""
    return Workspace(tmp_path / "workspace", tmp_path / "cache")
