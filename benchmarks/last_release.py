"""The last release as a command of its own, so that it is measured in the same run as this one."""

import compileall
import functools
import os
import sys
from pathlib import Path

from benchmarks.timing import Command
from tests import releases

_SCRIPT = """#!{python}
import sys
sys.path.insert(0, {folder!r})
from gpuselect._cli.main import main
sys.exit(main())
"""


def beside(*arguments: str) -> dict[str, Command]:
    """The command in both releases. Without git history, only in this one."""
    script = _install()
    old = {"gpuselect 0.3": [script, *arguments]} if script else {}
    return {"gpuselect": ["gpuselect", *arguments], **old}


@functools.cache
def _install() -> str | None:
    folder = releases.extract(releases.LAST_RELEASE, os.environ["GPUSELECT_DIR"] + "-release")
    if folder is None:
        return None
    compileall.compile_dir(folder, quiet=1)
    script = Path(folder, "command")
    script.write_text(_SCRIPT.format(python=sys.executable, folder=folder))
    script.chmod(0o755)
    return str(script)
