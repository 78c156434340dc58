import os
from pathlib import Path

import pytest

from tests.tiny import write_tiny_model


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for all workers and child processes, so that each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("MPDL_CACHE_DIR", os.environ.get("MPDL_TEST_CACHE_DIR") or str(shared / "cache"))
        yield


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny-base"))


@pytest.fixture(scope="session")
def real_data_dir():
    folder = os.environ.get("MPDL_DATA_DIR")
    if not folder or not (Path(folder) / "sdgc").is_dir():
        pytest.skip("needs the Shakespeare and SDGC corpora in MPDL_DATA_DIR")
    return Path(folder)
