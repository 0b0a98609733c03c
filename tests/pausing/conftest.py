import pytest

from tests.standin import MIB, Card


@pytest.fixture
def gpu(driver):
    """One stand-in GPU that gives 2 GiB. It is small, since a pause needs as much host memory."""
    return driver([Card(total=2560 * MIB)], live=True)
