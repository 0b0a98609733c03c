import json
import os
from pathlib import Path

import pytest

from gpuselect._base.config import load_settings
from gpuselect._base.errors import UsageError
from gpuselect._base.settings import Limits, Settings
from gpuselect._base.units import Percent
from gpuselect._devices.described import load_description
from tests.support import cli, mask_for, output, python

SAMPLE = '# Café\ndir = "/srv/claims"\nexclude = [0, "2-3"]\npolicy = "Pack"\nthreshold = "30%"\n'


@pytest.fixture
def config():
    return Path(os.environ["GPUSELECT_CONFIG"])


def test_flags_beat_the_environment_which_beats_the_file(config, machine):
    machine("workstation")
    config.write_text('policy = "pack"')
    assert mask_for() == "0"
    assert mask_for(GPUSELECT_POLICY="memory") == "3"
    assert mask_for("--policy=pack", GPUSELECT_POLICY="memory") == "0"


def test_the_threshold(config, machine):
    machine("workstation")
    config.write_text('threshold = "90%"')
    assert mask_for("--only=2") == "2"
    assert mask_for("--only=2", GPUSELECT_THRESHOLD="1G") == 75


def test_the_folder(config, one_gpu, tmp_path, claims_dir):
    config.write_text(f'dir = "{tmp_path}/site"')
    assert mask_for() == "0" and claims_dir.exists() and not (tmp_path / "site").exists()
    assert mask_for(GPUSELECT_DIR=None) == "0" and (tmp_path / "site").exists()


def test_no_flag_offers_an_excluded_gpu(config, machine):
    machine("workstation")
    config.write_text('exclude = "3"')
    assert mask_for("--exclude=0") == "1"
    assert mask_for("--only=3") == 69


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows(config, monkeypatch, encoding):
    monkeypatch.delenv("GPUSELECT_DIR")
    config.write_text(SAMPLE, encoding=encoding, newline="\r\n")
    assert load_settings() == Settings(
        "/srv/claims", ("0", "2-3"), "pack", Percent(30), file=str(config)
    )


def test_the_queue_and_the_limits(config):
    assert (load_settings().queue, load_settings().limits) == ("turns", Limits(None, None, None))
    config.write_text(
        'queue = "FIFO"\n[limits]\ngpus_per_user = 4\ntime = "48h"\n'
        'reservation = "1 day"\nover_budget = "end"'
    )
    assert load_settings().queue == "fifo"
    assert load_settings().limits == Limits(4, 48 * 3600, 86400, "end")


def test_an_edit_is_seen_even_if_it_keeps_the_size_and_the_date(config):
    config.write_text("exclude = 1")
    before = config.stat()
    assert load_settings().exclude == ("1",)
    config.write_text("exclude = 2")
    os.utime(config, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_settings().exclude == ("2",)


def test_keys_of_a_later_release_are_each_named_once(config, capsys):
    config.write_text(
        'include = 1\npolicy = "pack"\n[limits]\ngpus_per_node = 2\ntimeout = 1\n[mail]\ndir = "x"'
    )
    assert load_settings().policy == load_settings().policy == "pack"
    lines = capsys.readouterr().err.splitlines()
    names = ("'include'", "[mail]", "'gpus_per_node'", "'timeout'")
    assert all(name in line and "ignored" in line for name, line in zip(names, lines, strict=True))


@pytest.mark.afresh
def test_a_relative_path_survives_a_change_of_folder(config, machine):
    machine("workstation")
    config.write_text('exclude = "3"')
    relative = {"cwd": config.parent, "GPUSELECT_CONFIG": config.name}
    inner = "cd / && gpuselect run -- printenv CUDA_VISIBLE_DEVICES"
    assert output(cli("run", "--only=1,3", "--", "sh", "-c", inner, **relative)) == "1"
    code = """
        import os
        from gpuselect import claim_best_gpu
        os.chdir("/")
        with claim_best_gpu(only="1,3") as gpu:
            print(gpu.index)
    """
    assert output(python(code, **relative)) == "1"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('treshold = "1G"', "unknown key 'treshold'; did you mean 'threshold'"),
        ('[gpuselect]\npolicy = "pack"', "remove the line [gpuselect]"),
        ("[limit]\ntime = '1h'", "unknown section [limit]; did you mean 'limits'"),
        ("[limits]\ngpus-per-user = 1", "did you mean 'gpus_per_user'"),
        ("[limits]\nqueue = 'fifo'", "move it above the line [limits]"),
        ("gpus_per_user = 1", "put it below the line [limits]"),
        ("limits = 4", "limits is a section"),
        ("queue = 'fair'", "use turns, fifo"),
        ("[limits]\ntime = 48", 'with its unit, like "48h"'),
        ("[limits]\nidle = '0h'", "remove the line for no limit"),
        ("[limits]\ngpus_per_user = true", "a number above 0"),
        ("[limits]\ngpus_per_user = nan", "a number above 0"),
        ("[limits]\nover_budget = 'kill'", "use protect, warn, end"),
        ("[exclude]\na = 1", "exclude must list GPUs"),
        pytest.param("[limits]\ngpus_per_user = 1" + "0" * 400, "a number above 0", id="large"),
        pytest.param("threshold = 0x" + "f" * 9000, "far too long", id="long"),
        pytest.param("exclude = " + "[" * 30_000, "nested too deeply", id="nested"),
        pytest.param("a." * 30_000 + "a = 1", "line 1 has over 100 dots", id="dotted"),
        ("threshold = 50", 'like "50%"'),
        ("threshold = 0.5", 'like "50%"'),
        ("policy = pack", "line 1"),
        ('policy = "fastest"', "use memory, capability, pack"),
        ('dir = "~/claims"', "give an absolute path"),
        ('dir = "/a\\u0000"', "must be a path"),
        ("# Caf\xe9", "save it as UTF-8"),
        (SAMPLE.encode("utf-16").decode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_remedy(config, content, words):
    config.write_text(content, encoding="latin-1")
    with pytest.raises(UsageError) as refusal:
        load_settings()
    assert words in str(refusal.value) and str(config) in str(refusal.value)


def test_a_missing_file_is_one_line(tmp_path):
    result = cli("status", GPUSELECT_CONFIG=tmp_path / "none.toml")
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    assert "GPUSELECT_CONFIG" in result.stderr


def test_a_saved_machine_reads_the_same_after_windows_and_a_web_page(tmp_path):
    saved = output(cli("status", "--json", "--machine=workstation"))
    path = tmp_path / "machine.json"
    retyped = saved.replace("RTX A", "RTX\xa0A").replace('"PHB"', '" phb"')
    path.write_text(retyped, encoding="utf-16", newline="\r\n")
    assert load_description(str(path)).gpus == load_description("workstation").gpus
    again = output(cli("status", "--json", "--machine", path))
    assert json.loads(again)["gpus"] == json.loads(saved)["gpus"]
