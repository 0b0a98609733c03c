import os
import re
import shutil
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.standin import Card
from tests.support import GIB, Job, cli, holder, output, python, run, waiter
from tests.sweeps.helpers import until

ALERTS = Path(__file__).parents[2] / "examples/alerts.yml"


def parse(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def values(samples, name, by="gpu"):
    return {s.labels.get(by): s.value for s in samples if s.name == f"gpuselect_{name}"}


def test_a_busy_machine_with_odd_labels(driver):
    silent = Card(unsupported={"memory", "memory_v2", "utilization", "processes"})
    gpus = driver([Card(name='A "100" \\', utilization=40), silent, Card(fault="lost")])
    job = holder("--only=0", "--memory=20G", "--label", 'a"b\\c\n} é' + os.fsdecode(b"\xff"))
    holder("--only=1")
    waiter("--only=1")
    gpus.cards[0].processes = [(job.pid, 3 * GIB)]
    gpus.save()

    samples = parse(output(cli("metrics")))

    assert all(sample.name.startswith("gpuselect_") for sample in samples)
    assert values(samples, "gpu_memory_total_bytes", "name") == {'A "100" \\': 80 * GIB}
    assert values(samples, "gpu_utilization_ratio") == {"0": 0.4}
    assert values(samples, "gpu_memory_claimable_bytes") == {"0": 59.5 * GIB, "1": 0}
    assert values(samples, "gpu_fault") == {"0": 0, "1": 0, "2": 1}
    assert values(samples, "gpu_unclaimed_processes") == {"0": 0}
    assert values(samples, "claim_budget_bytes") == {"0": 20 * GIB}
    assert values(samples, "claim_memory_used_bytes", "label") == {'a"b\\c\\n} é\\udcff': 3 * GIB}
    assert values(samples, "waiting_requests") == {None: 1}
    assert values(samples, "longest_wait_seconds")[None] > 0


def test_output_replaces_the_file_in_one_step(one_gpu, tmp_path):
    folder = tmp_path / "collector"
    folder.mkdir()
    path = folder / "gpuselect.prom"
    path.write_text("old")
    with path.open() as earlier_reader:
        assert output(cli("metrics", "--output", path)) == ""
        assert earlier_reader.read() == "old"
    assert values(parse(path.read_text()), "claims") == {None: 0}
    assert list(folder.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o644

    for bad in (folder, folder / "missing" / "x.prom"):
        result = cli("metrics", "--output", bad)
        assert result.returncode == 2 and str(bad) in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", ["PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"])
def test_another_programs_folder_of_metrics_is_left_alone(one_gpu, tmp_path, monkeypatch, name):
    folder = tmp_path / "of-a-web-server"
    monkeypatch.setenv(name, str(folder))
    assert values(parse(output(cli("metrics"))), "claims") == {None: 0}
    folder.mkdir()
    assert values(parse(output(cli("metrics"))), "claims") == {None: 0}
    assert list(folder.iterdir()) == []


def test_without_prometheus_client():
    result = python("""
        import sys
        sys.modules["prometheus_client"] = None
        from gpuselect._cli.main import main
        sys.exit(main(["metrics"]))
    """)
    assert result.returncode == 69
    assert result.stderr.endswith("run `pip install prometheus-client`\n")


def test_use_by_user_with_and_without_claims(driver):
    gpus, job, stranger = driver([Card(), Card()]), holder("--only=0"), Job("sleep", "600")
    gpus.cards[1].processes = [(stranger.pid, 2 * GIB)]
    gpus.save()
    before = parse(output(cli("metrics")))
    job.finish()
    assert list(values(before, "user_unclaimed_memory_bytes", "user").values()) == [2 * GIB]

    def seconds(samples):
        return sum(values(samples, "user_gpu_seconds_total", "user").values())

    assert until(lambda: seconds(parse(output(cli("metrics")))) > seconds(before))


def test_the_sample_alerts_name_metrics_that_exist(driver):
    gpus = driver([Card(), Card()])
    gpus.cards[1].processes = [(Job("sleep", "600").pid, 60 * GIB)]
    gpus.save()
    holder("--time=1h"), waiter()
    named = set(re.findall(r"gpuselect_\w+", ALERTS.read_text()))
    assert named
    until(lambda: named <= {sample.name for sample in parse(output(cli("metrics")))})


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_promtool_accepts_the_alerts_and_the_metrics(one_gpu):
    holder().finish()
    assert "SUCCESS" in output(run("promtool", "check", "rules", ALERTS))
    output(run("promtool", "check", "metrics", input=cli("metrics").stdout))
