import pytest

from tests.sweeps.helpers import cancel_unfinished


@pytest.fixture(autouse=True)
def in_a_scratch_folder(claims_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    cancel_unfinished()
