import pytest

from gpuselect._sweeps.location import has_unfinished_jobs
from tests.standin import Card
from tests.support import cli


@pytest.fixture(autouse=True)
def gpus(claims_dir, driver, tmp_path, monkeypatch):
    """One stand-in GPU, whose processes the test sets."""
    monkeypatch.chdir(tmp_path)
    yield driver([Card()])
    if has_unfinished_jobs():
        cli("cancel", "--all")
