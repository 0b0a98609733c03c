"""Draw docs/status.svg from the real `gpuselect status --watch` of a busy stand-in machine.

Run `python -m docs.draw_status` as root in the checkout: the jobs run under accounts of their own.
"""

import html
import os
import pty
import subprocess
import tempfile
import termios
import time
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from tests import standin, support
from tests.accounts import as_user
from tests.support import GIB, HOLD, Job

USERS = {61001: "alice", 61002: "bob", 61003: "chen", 61004: "dara"}
ALICE, BOB, CHEN, DARA = USERS
# The accounts are in no passwd file, so the viewer is told their names.
NAMES = f"import pwd, types; pwd.getpwuid = lambda u: types.SimpleNamespace(pw_name={USERS}[u])\n"
COLUMNS, CELL_WIDTH, LINE_HEIGHT, MARGIN = 80, 9, 20, 16
BAR_OPACITIES = {"█": 1, "▒": 0.4}


def make_busy(driver):
    def compute(pid, gpus, gibibytes, utilization):
        for index in gpus:
            driver.cards[index].processes.append((pid, int(gibibytes * GIB)))
            driver.cards[index].utilization = utilization
        driver.save()

    def start(uid, request):
        return Job(*as_user(uid, "run", *request.split(), "--", *HOLD))

    def hold(uid, request, gibibytes, utilization):
        job = start(uid, request)
        compute(job.pid, map(int, job.line().split(",")), gibibytes, utilization)

    hold(ALICE, "-g 2 --only 0-1 --time 6h --label llama", 71.4, 98)
    hold(BOB, "--memory 30G --only 2 --label lr=0.01", 24.2, 87)
    hold(BOB, "--memory 30G --only 2 --label lr=0.1", 17.9, 87)
    hold(DARA, "--memory 10G --only 3 --label eval", 12.6, 41)
    reserved = support.run(*as_user(CHEN, "reserve", "--for=4h", "--only=4", "--label=notebook"))
    reservation = reserved.stderr.partition("reservation ")[2][:8]
    hold(CHEN, f"--reservation {reservation} --memory 40G --label tokenizer", 33.0, 64)
    hold(DARA, "--only 5 --label debug", 9.3, 0)
    program = "printf python > /proc/self/comm; read _"
    stranger = subprocess.Popen(["sh", "-c", program], stdin=subprocess.PIPE, user=BOB)
    compute(stranger.pid, [6], 52.5, 76)
    start(CHEN, "-g 2 --only 0-1 --label pretrain").says("waiting for")
    start(BOB, "-g 2 --label ablation").says("waiting for")
    return stranger


def watch_one_frame():
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (60, COLUMNS))
    environment = {**os.environ, "TERM": "xterm", "LC_ALL": "C.UTF-8", "NO_COLOR": ""}
    command = as_user(0, "status", "--watch", prelude=NAMES)
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, env=environment) as viewer:
        written = b""
        while written.count(b"\x1b[J") < 5:
            written += os.read(reader, 65536)
        viewer.terminate()
    frame = written.split(b"\x1b[J")[4].decode()
    return frame.replace("\x1b[H", "").replace("\x1b[2K", "").splitlines()


def draw(lines):
    """Each word is placed and stretched to its cells, so that any monospace font lines up."""
    console, shapes = Console(), []
    for row, line in enumerate(lines):
        column, y = 0, MARGIN + LINE_HEIGHT * row
        for text, style, _ in Text.from_ansi(line).render(console):
            color = style.color.get_truecolor(MONOKAI).hex if style and style.color else "#d9d9d9"
            look = f'fill="{color}"'
            look += ' font-weight="bold"' * bool(style and style.bold)
            look += ' opacity="0.6"' * bool(style and style.dim)
            for word in text.split(" "):
                x, width = MARGIN + CELL_WIDTH * column, CELL_WIDTH * len(word)
                if word[:1] in BAR_OPACITIES:
                    place = f'x="{x}" y="{y + 3}" width="{width}" height="{LINE_HEIGHT - 5}"'
                    shapes.append(f'<rect {place} {look} opacity="{BAR_OPACITIES[word[0]]}"/>')
                elif word:
                    place = f'x="{x}" y="{y + 15}" textLength="{width}"'
                    shapes.append(f"<text {place} {look}>{html.escape(word)}</text>")
                column += len(word) + 1
            column -= 1
    width, height = 2 * MARGIN + CELL_WIDTH * COLUMNS, 2 * MARGIN + LINE_HEIGHT * len(lines)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            f' viewBox="0 0 {width} {height}" font-size="15"'
            ' font-family="DejaVu Sans Mono, Menlo, Consolas, monospace">',
            f'<rect width="{width}" height="{height}" rx="8" fill="#16181d"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def main():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        folder.chmod(0o1777)
        (folder / "site.toml").touch()
        cards = [standin.Card(name="NVIDIA A100-SXM4-80GB", nvswitch=12) for _ in range(8)]
        driver = standin.Driver(standin.build(folder / "lib"), folder / "state", cards)
        os.environ.update(driver.environment)
        os.environ.update(GPUSELECT_DIR=f"{name}/claims", GPUSELECT_CONFIG=f"{name}/site.toml")
        try:
            with make_busy(driver):
                # So that the ages are not all a few seconds.
                time.sleep(20)
                lines = watch_one_frame()
        finally:
            support.end_jobs()
    print(*lines, sep="\n")
    Path(__file__).with_name("status.svg").write_text(draw(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
