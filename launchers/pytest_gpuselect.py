"""What pytest loads at every start. Until the plugin is turned on, it imports nothing of ours."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from gpuselect import ClaimedGpu


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpuselect")
    text = "claim a GPU, and run each test within a memory budget on it"
    group.addoption("--gpuselect", action="store_true", help=text)
    text = 'like --gpuselect, with the flags of `gpuselect run`: "-g 4 --memory 4G"'
    group.addoption("--gpuselect-request", metavar="FLAGS", help=text)
    parser.addini("gpuselect_request", text)


# It runs before pytest captures the output, so that a wait can be seen.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Iterator[None]:
    options = early_config.known_args_namespace
    flags = options.gpuselect_request or early_config.getini("gpuselect_request")
    if options.gpuselect or flags or options.gpuselect_request is not None:
        from gpuselect._pytest.run import start

        start(early_config, flags)
    yield


def pytest_configure(config: pytest.Config) -> None:
    marker = "gpuselect(gpus=1, exclusive=False, **request): the GPUs that the test needs"
    config.addinivalue_line("markers", marker)


@pytest.fixture
def claimed_gpu() -> ClaimedGpu:
    """The GPU that gpuselect has claimed for this test; the first, if there are several."""
    from gpuselect import current_gpu

    return current_gpu() or pytest.fail("no GPU is claimed; add --gpuselect", pytrace=False)
