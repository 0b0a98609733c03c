"""The code samples of the manual. A line `<!-- needs: WHAT -->` before one says what it needs."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import output, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"(?:<!-- needs: (.*) -->\n)?```(python|sh|toml)\n((?s:.*?))```")


def samples(needing=None):
    return [
        pytest.param(
            block[2], block[3], id=f"{page.name}:{text.count(os.linesep, 0, block.start())}"
        )
        for page, text in ((page, page.read_text()) for page in PAGES)
        for block in _BLOCK.finditer(text)
        if block[1] == needing
    ]


def run_sample(language, code, folder):
    (folder / "train.py").write_text("print('trained')")
    (folder / "app").write_text("#!/bin/sh\necho $CUDA_VISIBLE_DEVICES")
    (folder / "app").chmod(0o755)
    sample = folder / f"sample.{language}"
    sample.write_text(code)
    if language == "toml":
        return run("gpuselect", "pick", GPUSELECT_CONFIG=sample)
    return run(
        *(["bash", "-e"] if language == "sh" else [sys.executable]),
        sample,
        cwd=folder,
        PRTE_MCA_rmaps_default_mapping_policy=":oversubscribe",
    )


def install_wheel(site):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    output(run(*pip, "--no-build-isolation", "--target", site, ROOT))
    return site
