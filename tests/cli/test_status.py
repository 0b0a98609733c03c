import json
import os
import pty
import re
import signal
import subprocess
import termios
from pathlib import Path

import pytest

from gpuselect._base.proc import children
from tests import standin
from tests.accounts import as_user, needs_root
from tests.standin import Card
from tests.support import GIB, HOLD, Job, cli, holder, output, run, status, waiter

ODD_LABEL = "[bold]a[/] :smile: \x1b[31m\nb"


def text(*arguments, **environment):
    return output(cli("status", *arguments, **{"LC_ALL": "C.UTF-8", **environment}))


def row(shown, start):
    """The words of the first line that starts so."""
    lines = (" ".join(line.split()) for line in shown.splitlines())
    return next(line for line in lines if line.startswith(start))


def on_terminal(*arguments, size=(40, 80), until=None, **environment):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, size)
    inherited = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
    variables = {**inherited, "TERM": "xterm", "LC_ALL": "C.UTF-8", **environment}
    command = ["gpuselect", "status", *arguments]
    written = b""
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, env=variables) as process:
        os.close(terminal)
        try:
            while not (until and until in written):
                written += os.read(reader, 65536)
        except OSError:
            pass
        process.terminate()
    os.close(reader)
    return written.decode()


def plain(written):
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", written)


def test_no_gpu_is_one_line_and_no_failure(driver):
    driver([], init_error=9)
    assert output(cli()).startswith("No GPU was found")


def test_a_busy_machine(driver):
    gpus = driver([Card(), Card(), Card(), Card(fault="lost"), Card()])
    Path(os.environ["GPUSELECT_CONFIG"]).write_text("exclude = 4")
    whole = holder("--only=0", "--label=train")
    share = holder("--only=1", "--memory=40G", "--label=sweep")
    greedy = holder("--only=1", "--memory=1G", "--label=greedy")
    stranger = Job("cat")
    gpus.cards[0].processes = [(whole.pid, 20 * GIB)]
    gpus.cards[1].processes = [(share.pid, 10 * GIB), (greedy.pid, 5 * GIB)]
    gpus.cards[1].utilization = 93
    gpus.cards[2].processes = [(stranger.pid, 60 * GIB)]
    gpus.save()

    shown = text()

    ids = {claim["label"]: claim["id"] for claim in status()["claims"]}
    assert shown.startswith("5 GPUs, 0 free; 3 claims, 0 waiting")
    assert row(shown, "0 Stand").endswith("████▒▒▒▒▒▒▒▒▒▒▒▒ 20.0 80.0 0% held")
    assert row(shown, "1 Stand").endswith("███▒▒▒▒▒▒······· 15.0 80.0 93% shared, 34.5 left")
    assert row(shown, "2 Stand").endswith("unclaimed use")
    assert row(shown, "3 ").endswith("? ? ? ? fault") and "GPU 3: lost" in shown
    assert row(shown, "4 Stand").endswith("never offered")
    held = rf" {whole.pid} 0 \d+s 20.0 whole \[idle( \d+s)?\] train$"
    assert re.search(held, row(shown, ids["train"]))
    assert row(shown, ids["sweep"]).endswith("10.0 40.0 sweep")
    assert row(shown, ids["greedy"]).endswith("5.0 1.0 [over budget] greedy")
    assert re.search(rf"{stranger.pid} +60.0 +cat$", shown)
    assert all(len(line) <= 80 and line == line.rstrip() for line in shown.splitlines())
    assert "\x1b" not in shown


def test_unknown_is_not_zero_and_not_idle(driver):
    driver([Card(unsupported={"memory", "memory_v2", "utilization", "processes"})])
    holder()
    shown, (claim,) = text(), status()["claims"]
    assert row(shown, "0 Stand").endswith("? ? ? ? held")
    assert row(shown, claim["id"]).endswith("? whole sh")
    assert (claim["memory_used"], claim["idle"]) == (None, None)


def test_inner_claims_stand_under_their_reservation(machine):
    machine("dgx-a100")
    output(cli("reserve", "--for=4h", "--label=outer"))
    (reservation,) = status()["claims"]
    holder("--label=other")
    holder("--reservation", reservation["id"], "--label=inner")
    first, second, third = text().splitlines()[-3:]
    assert re.search(r"\[(4h00m|3h59m) left\] outer$", first)
    assert second.startswith("└ ") and second.endswith("inner")
    assert third.endswith("other")


def test_the_queue(machine):
    machine("workstation")
    holder("--only=0")
    stopped = waiter("--only=0", "--memory=2G", "--label=paused")
    stopped.stop()
    large = waiter("-g2", "--only=0,1", "--label=large")
    shown = text()
    queue = shown.partition("Queue")[2]
    assert re.search(rf"{stopped.pid} \d+s 1 x 2.0 GiB - \[stopped\] paused$", row(queue, "1 "))
    assert re.search(rf"{large.pid} \d+s 2 GPUs 0-1 large$", row(queue, "2 "))
    assert row(shown, "1 RTX").endswith("held back")
    assert "is stopped" in row(queue, "#1 waits") and "GPU 0: held by" in row(queue, "#2 waits")


def test_time_limits_give_ends_and_starts(one_gpu):
    holder("--time=2h")
    waiter("--label=next")
    found, shown = status(), text()
    (claim,), (waiting,) = found["claims"], found["waiting"]
    assert 0 <= waiting["starts_by"] - claim["ends_by"] <= 32
    assert re.search(r"\[(2h00m|1h59m) left\]", row(shown, claim["id"]))
    assert re.search(r"\d\d:\d\d next$", row(shown, f"1 {waiting['id']}"))


def test_one_users_part(one_gpu):
    holder()
    waiter()
    assert "has 1 claim, 1 waiting" in text("--user", os.geteuid())
    others = json.loads(text("--json", "--user=61001"))
    assert (len(others["gpus"]), others["claims"], others["waiting"]) == (1, [], [])


def test_a_job_that_computes_on_another_gpu_is_named_by_its_claim(driver):
    gpus = driver([Card(), Card()])
    job = holder("--only=0", "--label=astray")
    gpus.cards[1].processes = [(job.pid, GIB)]
    gpus.save()
    found = status()
    (claim,), (process,) = found["claims"], found["unclaimed"]
    assert process["claim"] == claim["id"]
    assert f"Claim {claim['id']} (astray) holds GPU 0, but its process {job.pid} " in text()


def test_the_pid_is_that_of_the_child_that_keeps_the_claim(one_gpu):
    job = Job("gpuselect", "run", "--", "sh", "-c", "exec 3<&0; cat <&3 & echo $!")
    child = int(job.line())
    job.process.wait()
    assert [claim["pid"] for claim in status()["claims"]] == [child]


def test_a_containers_job_has_the_pid_that_the_host_knows(one_gpu, in_namespaces):
    container = Job(*in_namespaces, "gpuselect", "run", "--", *HOLD)
    container.line()
    assert [claim["pid"] for claim in status()["claims"]] == children(container.pid)


@pytest.mark.parametrize("left", [[Card(fault="lost")], [Card()], []], ids=["lost", "gone", "none"])
def test_a_claim_is_shown_when_all_its_gpus_are_lost(driver, left):
    gpus = driver([Card(), Card()])
    holder("--only=1", "--label=stranded")
    gpus.cards[:] = [gpus.cards[0], *left] if left else []
    gpus.save()
    assert text().endswith("[GPU lost] stranded")


def test_labels_stay_text_and_every_terminal_is_served(machine):
    machine("mig-a100")
    holder("--memory=1G", "--label", ODD_LABEL + "é" * 100)
    assert r"[bold]a[/] :smile: \x1b[31m\nb" + "é" * 100 in text()

    colored, uncolored = on_terminal(), on_terminal(NO_COLOR="1")
    assert "\x1b[36m" in colored and not re.search(r"\x1b\[[0-9;]*3[0-7]m", uncolored)
    lines = plain(colored).splitlines()
    assert max(map(len, lines)) <= 80 and lines[-1].endswith("…")
    assert "shared, 18.5 left" in colored

    ascii_only = plain(on_terminal(LC_ALL="C"))
    assert ascii_only.isascii() and "=..." in ascii_only and "\\u" not in ascii_only


def test_watch_in_a_pipe_prints_changes_only(machine):
    machine("workstation")
    job = holder("--label=first")
    watch = Job("gpuselect", "status", "--watch", "--interval=50ms")

    def next_summary():
        while "waiting" not in (line := watch.line()):
            assert "\x1b" not in line
        return line

    assert "1 claim," in next_summary()
    while not re.search(r" [2-9]s .*first|[0-9]{2}s .*first", text()):
        pass
    job.finish()
    assert "0 claims," in next_summary()
    watch.process.stdout.close()
    watch.process.wait(30)


def test_watch_as_json_lines(machine):
    machine("workstation")
    watch = Job("gpuselect", "status", "--watch", "--json", "--interval=50ms")
    assert json.loads(watch.line())["claims"] == []
    job = holder()
    assert [claim["pid"] for claim in json.loads(watch.line())["claims"]] == [job.pid]


def test_watch_keeps_the_queue_in_view_on_a_low_terminal(machine):
    machine("dgx-a100")
    holder("-g8", "--label=all")
    waiter("--label=next")
    frame = on_terminal("--watch", size=(10, 80), until=b"\x1b[J").partition("\x1b[J")[0]
    lines = plain(frame).splitlines()
    assert len(lines) == 9 and lines[4] == "and 6 more GPUs"
    assert lines[6].endswith("all") and lines[8].endswith("next")


@pytest.mark.parametrize("end", ["q", signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_watch_restores_the_terminal_however_it_ends(one_gpu, end):
    keyboard, terminal = pty.openpty()
    usual = termios.tcgetattr(terminal)
    command, variables = ["gpuselect", "--watch", "--interval=1h"], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, env=variables) as watch:
        written = b""
        while b"\x1b[J" not in written:
            written += os.read(keyboard, 65536)
        assert termios.tcgetattr(terminal) != usual
        os.write(keyboard, b"xq") if end == "q" else watch.send_signal(end)
    assert (watch.returncode == 0) == (end == "q")
    assert termios.tcgetattr(terminal) == usual
    os.close(keyboard)
    os.close(terminal)


def test_watch_says_how_long_it_saw_a_claim_idle(driver):
    driver([Card()])
    output(cli("reserve", "--for=1h"))
    assert "[idle 1s]" in on_terminal("--watch", "--interval=0.2", until=b"[idle 1s]")


@pytest.mark.parametrize("flags", [["--interval=1"], ["--watch", "--interval=0"]])
def test_bad_interval(flags):
    result = cli("status", *flags)
    assert result.returncode == 2 and result.stderr.startswith("gpuselect: --interval")


@needs_root
def test_another_users_reservation_is_not_called_empty(public, standin_libraries):
    gpus = standin.Driver(standin_libraries, public / "state", [Card(utilization=80)])
    output(run(*as_user(61001, "reserve", "--for=1h"), **gpus.environment))
    with subprocess.Popen(HOLD, stdin=subprocess.PIPE, user=61001) as notebook:
        gpus.cards[0].processes = [(notebook.pid, GIB)]
        gpus.save()
        seen = json.loads(output(run(*as_user(61002, "status", "--json"), **gpus.environment)))
    (claim,) = seen["claims"]
    assert (claim["user"], claim["memory_used"], claim["idle"]) == ("61001", None, None)
    assert seen["unclaimed"] == []
