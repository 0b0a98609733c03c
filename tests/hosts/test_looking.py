import json
import signal
import sys
from pathlib import Path

import pytest

from tests.releases import LAST_RELEASE, extract
from tests.support import cli, holder, output, waiter


def test_one_view_of_hosts_that_work_and_a_line_for_each_that_does_not(lab, tmp_path):
    busy, chatty, frozen, locked, bare = map(
        lab.add, ("busy", "chatty", "frozen", "locked", "bare")
    )
    holder("--label", "[red]x\x1b[0m", **busy.environment), waiter(**busy.environment)
    (chatty.home / ".bashrc").write_text("printf '{\"welcome\": '; echo to the lab >&2\n")
    frozen._server.send_signal(signal.SIGSTOP)
    locked.start("PubkeyAuthentication no")
    # The first word would be sh, and its arguments the places where gpuselect is installed here.
    bare.start("""ForceCommand eval "set -- $SSH_ORIGINAL_COMMAND"; PATH=/none /bin/sh -c "$3" """)
    hosts = "--hosts=busy,chatty,frozen,locked,bare,down"
    found = {
        each["host"]: each for each in json.loads(output(cli("status", hosts, "--json")))["hosts"]
    }
    assert [len(found[name]["status"]["claims"]) for name in ("busy", "chatty")] == [1, 0]
    causes = {"frozen": "no answer", "locked": "denied", "bare": "not installed", "down": "refused"}
    for name, cause in causes.items():
        assert (found[name]["status"], cause in found[name]["error"]) == (None, True), found[name]

    shown = output(cli("status", "--hosts", "busy, chatty", "--hosts=down"))
    rows = [line.split() for line in shown.splitlines()]
    assert [(row[0], row[7]) for row in rows[2:4]] == [("busy", "held"), ("chatty", "free")]
    assert "([red]x\\x1b[0m)" in shown and "busy: 1 GPU, 0 free; 1 waiting" in shown
    assert cli("status", "--hosts=down").returncode == 69


def test_a_host_with_an_earlier_release_is_named(lab, tmp_path):
    if not (earlier := extract(LAST_RELEASE, tmp_path / "earlier")):
        pytest.skip("this checkout lacks that release")
    lab.add("old").start(f"ForceCommand cd {earlier} && {sys.executable} -m gpuselect _agent")
    assert "old: it runs gpuselect 0.3.0; install" in cli("status", "--hosts=old").stdout


@pytest.mark.parametrize(
    "name", ["-oProxyCommand=touch${IFS}hit", "a;touch${IFS}hit", "$(>hit)", ","]
)
def test_a_name_that_ssh_or_a_shell_would_act_on_is_refused(lab, name):
    assert cli("status", f"--hosts={name}").returncode == 2
    assert not Path("hit").exists()


def test_pick_names_the_host_where_a_request_starts_soonest(lab):
    small, long, short = lab.add("small"), lab.add("long", 2), lab.add("short", 2)
    holder("--time=9h", **long.environment), holder("--time=1h", **short.environment)

    def pick(*request):
        result = cli("pick", "--hosts=down,small,long,short", "--json", *request)
        return result.returncode, json.loads(result.stdout)["chosen"]

    assert pick("-g2", "--label=$(>hit)'") == (75, "short")
    holder(**long.environment), holder(**short.environment)
    assert (pick(), pick("-g3")) == ((0, small.name), (69, None))
    assert "chosen: GPU 0" in output(cli("pick", "--hosts=long,small")).splitlines()[1]
