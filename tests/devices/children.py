"""Running test code in another Python, where it may start CUDA and sees the stand-ins."""

import sys
import textwrap

from tests.support import run


def python(*pieces, arguments=()):
    """Run the pieces of code as one program, which must succeed, and return its output."""
    code = "\n".join(map(textwrap.dedent, pieces))
    child = run(sys.executable, "-c", code, *arguments)
    assert child.returncode == 0, child.stderr
    return child.stdout
