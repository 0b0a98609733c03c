"""The wheel, installed outside the checkout."""

import os
import tomllib

from tests.samples import ROOT, install_wheel
from tests.support import output, run


def test_the_wheel_holds_one_package_and_its_launchers(tmp_path, machine):
    machine("dgx-1")
    site = install_wheel(tmp_path / "site")
    plugins = {"hydra_plugins", "pytest_gpuselect.py"}
    installed = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"bin", "gpuselect", *plugins}
    scripts = [path.name for path in ROOT.glob("launchers/gpuselect-*")]
    assert set(os.listdir(site / "bin")) == {"gpuselect", *scripts}
    assert (site / "gpuselect/py.typed").exists()

    script = """
        . gpuselect-hook.sh
        python -c 'import gpuselect; print(gpuselect.__file__, gpuselect.current_gpu().name)'
    """
    path = f"{site}/bin:{os.environ['PATH']}"
    shown = output(run("sh", "-ec", script, cwd=tmp_path, PYTHONPATH=site, PATH=path))
    assert shown.startswith(f"{site}/gpuselect/__init__.py Tesla V100")


def test_no_requirement_can_move_a_frameworks_pin():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # cuda-python pins its own version of cuda-bindings, which PyTorch pins too.
    assert [each for each in requirements if "cuda" in each] == ["cuda-bindings>=12.8"]
    assert not any("<" in each or "==" in each for each in requirements)
