"""Running test code in a fresh Python, where it may start CUDA and sees the stand-ins."""

import subprocess
import sys
import textwrap


def python(*pieces, arguments=()):
    """Run the pieces of code as one program, which must succeed, and return its output."""
    code = "\n".join(map(textwrap.dedent, pieces))
    command = [sys.executable, "-c", code, *arguments]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout
