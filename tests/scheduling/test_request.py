from datetime import timedelta

import pytest

from gpuselect import UsageError, claim_best_gpu, claim_gpus, rank_gpus
from gpuselect._base.units import Percent, parse_duration, parse_size
from gpuselect._devices.gpu import parse_capability
from tests.support import GIB, MIB


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[(text, 20 * GIB) for text in ("20GiB", "20G", "20 gb", " 20gi ", "20\u00a0GB", 20 * GIB)],
        *[("1.5g", 1536 * MIB), (".5G", 512 * MIB), ("512M", 512 * MIB), ("0", 0), (0, 0)],
        ("25 %", Percent(25)),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["20", "20000", "0.5", 20, 0.5, True, "-1G", "101%", "G", "1,5G", ""]
)
def test_sizes_that_are_refused(text):
    with pytest.raises(UsageError):
        parse_size(text)


def test_durations():
    spellings = ["5400", "5400s", "90m", "1h30m", "1h 30 min", "1.5H", 5400, timedelta(minutes=90)]
    assert {parse_duration(each) for each in spellings} == {5400}
    for wrong in ("", "-1", "1h30", "ten", "5 parsecs", float("nan"), -1, True):
        with pytest.raises(UsageError):
            parse_duration(wrong)


def test_capabilities():
    assert {parse_capability(each) for each in ("8.0", "8", "80", "SM_80", (8, 0), 8, 8.0)} == {
        (8, 0)
    }
    assert {parse_capability(each) for each in ("12", "120", "12.0", "sm_120a")} == {(12, 0)}
    for wrong in ("", "eight", "8.0.1", "8.65", "-8", (8,) * 3):
        with pytest.raises(UsageError):
            parse_capability(wrong)


def test_python_mistakes_name_their_remedy():
    with pytest.raises(UsageError, match="did you mean 'min_free'"):
        claim_best_gpu(minfree="1G")
    with pytest.raises(UsageError, match=r"claim_gpus\(2\)"):
        claim_best_gpu(2)
    for count in (0, -1, 1.5, True, 10**6):
        with pytest.raises(UsageError, match="from 1 to 1024"):
            claim_gpus(count)


@pytest.mark.parametrize(
    ("request_", "indices"),
    [
        ({}, [3, 1, 0]),
        ({"min_cc": "9.0"}, [3]),
        ({"name": "a5000", "min_free": "1G"}, [1, 2]),
        ({"name": "GeForce*Ti"}, [0]),
        ({"only": "0, 2-3"}, [3, 0]),
        ({"only": [1, "3"], "exclude": 3}, [1]),
        ({"only": range(2)}, [1, 0]),
        ({"min_free": "90%"}, [3, 1, 0]),
        ({"min_free": 0, "idle": True}, [3, 1, 0]),
        ({"arch": ["sm_80"]}, [1]),
        ({"policy": "pack"}, [0, 1, 3]),
        ({"policy": "capability", "min_free": 0}, [3, 1, 2, 0]),
        ({"policy": lambda gpu: gpu.index}, [0, 1, 3]),
    ],
)
def test_requests_on_a_mixed_workstation(machine, request_, indices):
    machine("workstation")
    assert [gpu.index for gpu in rank_gpus(**request_)] == indices


def test_uuid_prefixes_in_any_case_with_or_without_gpu(machine):
    machine("dgx-1")
    gpu = rank_gpus(only=5)[0]
    for word in (gpu, gpu.uuid, gpu.uuid[:10].upper(), gpu.uuid[4:12]):
        assert rank_gpus(only=word) == [gpu]
