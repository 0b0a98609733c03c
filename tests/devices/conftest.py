import pytest

from tests.standin.sysfs import Sysroot


@pytest.fixture
def sysroot(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSELECT_SYSROOT", str(tmp_path / "root"))
    return Sysroot(tmp_path / "root")
