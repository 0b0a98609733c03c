import sys
import textwrap

import pytest


@pytest.fixture(autouse=True)
def four_gpus(claims_dir, machine, request):
    if "driver" not in request.fixturenames:
        machine("pcie-server")


@pytest.fixture
def script(tmp_path):
    """script(code) is the command for it as a file, which spawned workers import again."""

    def write(code):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(code))
        return [sys.executable, "-u", path]

    return write
