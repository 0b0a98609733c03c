"""Several accounts on one machine, with no set-up by root."""

import json
import os
import shutil

import pytest

from tests.accounts import as_user, needs_root
from tests.support import HOLD, Job, cli, output, run, status

pytestmark = needs_root
ALICE, BOB = 61001, 61002


@pytest.fixture(autouse=True)
def like_tmp(public, one_gpu, machine, monkeypatch):
    """The claims folder does not exist yet, and its parent is open to all."""
    machine(shutil.copy(one_gpu, public))
    monkeypatch.setenv("GPUSELECT_DIR", str(public / "claims/gpuselect"))
    return public / "claims/gpuselect"


def job_of(uid, *request, **environment):
    secretive = "import os; os.umask(0o077)"
    return Job(*as_user(uid, "run", *request, "--", *HOLD, prelude=secretive), **environment)


def test_the_first_users_umask_and_tmpdir_keep_nobody_out(public):
    first = job_of(ALICE, TMPDIR=public / "claims")
    assert first.line() == "0"
    assert run(*as_user(BOB, "run", "--timeout=0", "--", "true")).returncode == 75
    second = job_of(BOB)
    assert f"held by {ALICE} (pid {first.pid})" in second.says("waiting for")
    first.kill()
    assert second.line() == "0"
    third = job_of(ALICE)
    third.says(f"held by {BOB}")
    second.finish()
    assert third.line() == "0"


def test_budgets_add_up_across_users():
    job_of(ALICE, "--memory=14G").line()
    job_of(BOB, "--memory=9G").line()
    assert job_of(BOB, "--memory=2G", "--timeout=0").finish().returncode == 75


def test_only_root_can_end_anothers_claim():
    job_of(ALICE).line()
    (claim,) = status()["claims"]
    refused = run(*as_user(BOB, "release", claim["id"]))
    assert (refused.returncode, "only they can end it" in refused.stderr) == (2, True)
    assert [each["id"] for each in status()["claims"]] == [claim["id"]]
    output(cli("release", claim["id"][:5]))
    assert job_of(BOB, "--timeout=0").line() == "0"


def test_the_owner_is_the_kernels_word_and_no_arguments_are_stored(like_tmp):
    Job(*as_user(ALICE, "run", "--", *HOLD, "--token=hunter2")).line()
    (path,) = like_tmp.glob("**/*.claim")
    assert "hunter2" not in path.read_text() + output(cli("status", "--json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"uid": 0, "user": "root"}))
    assert status()["claims"][0]["user"] == str(ALICE)


def test_an_unusable_folder_is_an_error_and_no_private_fallback(like_tmp):
    like_tmp.mkdir(mode=0o700)
    refused = job_of(BOB).finish()
    assert (refused.returncode, refused.stdout) == (69, "")
    assert "mode 1777" in refused.stderr.splitlines()[-1]


def test_a_folder_that_is_another_users_link_is_refused(like_tmp, public):
    (public / "elsewhere").mkdir()
    (public / "elsewhere").chmod(0o1777)
    like_tmp.symlink_to(public / "elsewhere")
    os.lchown(like_tmp, ALICE, ALICE)
    refused = cli("run", "--", "true")
    assert (refused.returncode, os.listdir(public / "elsewhere")) == (69, [])
