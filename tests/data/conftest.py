import pytest

from data_pipeline.readers import read_files
from data_pipeline.records import Speaker
from data_pipeline.spec import Reading


@pytest.fixture
def read(tmp_path):
    def read(name, content, kind="dialogue", speaker=None, **reading):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_files([str(tmp_path / name)], kind, (), Reading(**reading), speaker and Speaker(speaker))

    return read
