import pytest

from tests.standin import Card
from tests.sweeps.helpers import cancel_unfinished


@pytest.fixture(autouse=True)
def gpus(claims_dir, driver, tmp_path, monkeypatch):
    """One stand-in GPU, whose processes the test sets."""
    monkeypatch.chdir(tmp_path)
    yield driver([Card()])
    cancel_unfinished()
