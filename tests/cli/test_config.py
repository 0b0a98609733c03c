import json
import os
from pathlib import Path

import pytest

from gpuselect._config import Settings, load_settings
from gpuselect._devices.description import load_description
from gpuselect._errors import UsageError
from gpuselect._units import Percent
from tests.support import cli, mask_for, output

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
    assert load_settings() == Settings("/srv/claims", ("0", "2-3"), "pack", Percent(30))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('treshold = "1G"', "unknown key 'treshold'; did you mean 'threshold'"),
        ('[gpuselect]\npolicy = "pack"', "remove the line [gpuselect]"),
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
