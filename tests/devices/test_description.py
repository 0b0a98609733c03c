import json

import pytest

from gpuselect._devices.described import bundled_names, load_description
from tests.support import cli, status


@pytest.mark.parametrize("name", bundled_names())
def test_a_saved_machine_is_the_same_machine(tmp_path, name):
    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(status(GPUSELECT_MACHINE=name)))
    original, copy = load_description(name), load_description(str(saved))
    assert copy.gpus == original.gpus
    for a in original.gpus:
        assert copy.topology.cpus(a) == original.topology.cpus(a)
        assert copy.topology.numa_nodes(a) == original.topology.numa_nodes(a)
        assert copy.topology.nics(a) == original.topology.nics(a)
        for b in original.gpus:
            assert copy.topology.nvlinks(a, b) == original.topology.nvlinks(a, b)
            assert copy.topology.pcie_distance(a, b) == original.topology.pcie_distance(a, b)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "line 1"),
        ('{"gpus": [{"uuid": "GPU-1", "gfx_target": "MI300"}]}', "gfx_target"),
        ("[]", 'a list "gpus"'),
        ('{"gpus": [{}]}', '"uuid" is missing'),
        ('{"gpus": [{"uuid": "GPU-1"}, {"uuid": "GPU-1"}]}', "appears twice"),
        ('{"gpus": [{"uuid": "GPU-1", "memory_total": "lots"}]}', "memory_total is 'lots'"),
        ('{"gpus": [{"uuid": "GPU-1", "compute_capability": "new"}]}', "'new'"),
        ('{"gpus": [{"uuid": "GPU-1", "nvlinks": [1]}]}', "entry 0"),
        (json.dumps({"gpus": [{"uuid": f"GPU-{n}"} for n in range(257)]}), "at most 256"),
        *[
            (json.dumps({"gpus": [{"uuid": "GPU-1", key: value}]}), words)
            for key, value, words in [
                ("memory_total", 10**400, "memory_total is 1000"),
                ("utilization", 1e300, "from 0 to 100"),
                ("processes", [{"pid": 2**64}], "pid is"),
                ("nvlinks", {"1": 10**400}, "from 0 to 1023"),
                ("cpus", ",".join(["0-8000"] * 6000), "too many"),
                ("name", "x" * 10**6, "over 500 characters"),
                ("numa_nodes", "0", "not a list"),
                ("nics", ["a; b"], "nics is not"),
            ]
        ],
        (" " * 2**22 + "{}", "over 4 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_gets_one_line_with_the_remedy(tmp_path, claims_dir, content, words):
    (tmp_path / "bad.json").write_text(content)
    result = cli("run", "--machine", tmp_path / "bad.json", "--", "true")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, words in line, "status --json" in line) == (2, True, True)
    assert len(line) < 600 and not claims_dir.exists()


def test_an_unknown_name_lists_the_bundled_ones():
    result = cli("--machine", "dgx")
    assert (result.returncode, "dgx-a100" in result.stderr) == (2, True)
