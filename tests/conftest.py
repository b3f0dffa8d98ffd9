"""Fixtures shared by all tests, and the order of the files."""

import gc

import pytest

from harness import Workspace


def pytest_sessionstart():
    gc.disable()


def pytest_collection_finish():
    """The test files import torch and TVM, whose objects every collection of garbage would go through."""
    gc.freeze()
    gc.enable()


def pytest_collection_modifyitems(items):
    """A file runs in one process. The compiler's are short, so with them last no process ends long alone."""
    items.sort(key=lambda item: item.path.parent.parent.name == "compiler")


@pytest.fixture
def workspace(tmp_path):
    """An empty workspace with a cache of its own."""
    return Workspace(tmp_path / "workspace", tmp_path / "cache")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    from clusters import Cluster  # Importing Dask takes a second.

    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.add_worker("plain")
        cluster.add_worker("with-gpu", "--resources", "gpu=1")
        cluster.wait_for(2)
        yield cluster
    finally:
        for process in cluster.processes.values():
            process.kill()
            process.wait()
