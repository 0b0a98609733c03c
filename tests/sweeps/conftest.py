import pytest

from gpuselect._sweeps.location import has_unfinished_jobs
from tests.support import cli


@pytest.fixture(autouse=True)
def in_a_scratch_folder(claims_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if has_unfinished_jobs():
        cli("cancel", "--all")
