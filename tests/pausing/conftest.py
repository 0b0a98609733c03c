import pytest

from tests.pausing import helpers
from tests.standin import MIB, Card


@pytest.fixture(scope="package", autouse=True)
def command_server(standin_libraries):
    with helpers.serving_commands(standin_libraries):
        yield


@pytest.fixture
def gpu(driver):
    """One stand-in GPU that gives 2 GiB. It is small, since a pause needs as much host memory."""
    return driver([Card(total=2560 * MIB)], live=True)
