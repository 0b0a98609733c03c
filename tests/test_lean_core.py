"""Whoever does not need a feature never imports it."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import gpuselect
from gpuselect._base import features
from gpuselect._claims.claimant import RANK_VARIABLE
from gpuselect._claims.launchers import LAUNCHERS
from tests.standin import Card
from tests.support import output, python

PACKAGE = Path(gpuselect.__file__).parent
CORE = {"_base", "_devices", "_scheduling", "_store", "_claims", "_pinning"}
MOST_LINES = 11_400

# What may be imported inside a function. Measure with `python -X importtime` before adding to it.
SLOW_OR_OPTIONAL = """
    IPython.core.error cuda.bindings difflib filelock hashlib importlib matplotlib.colors
    matplotlib.figure prometheus_client prometheus_client.core pynvml pyopencl rich.console
    rich.progress rich.table rich.text shtab shutil subprocess tomllib
    gpuselect._cli.hosts gpuselect._cli.jobs gpuselect._cli.main gpuselect._cli.shell
    gpuselect._cli.status_text gpuselect._commands.hook gpuselect._hosts.agents
    gpuselect._hosts.scheduler gpuselect._hosts.tasks gpuselect._ranks.dry_run
    gpuselect._ranks.no_gpu gpuselect._supervisor.loop gpuselect._sweeps.wake
"""


def nodes(trees, *kinds):
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kinds)]


@pytest.fixture(scope="module")
def source():
    """Without the files that run in a job's own Python."""
    paths = (path for path in PACKAGE.rglob("*.py") if path.parent.name != "startup")
    return [ast.parse(path.read_text()) for path in paths]


def test_a_plain_claim_imports_only_the_core_and_locks_through_filelock(driver):
    driver([Card(), Card()])
    locks, lines, *modules = output(
        python("""
            import sys, filelock
            from unittest.mock import Mock
            filelock.lock_descriptor = Mock(wraps=filelock.lock_descriptor)
            from gpuselect import claim_best_gpu
            with claim_best_gpu(): pass
            ours = [name for name in sys.modules if name.startswith("gpuselect.")]
            lines = sum(len(open(sys.modules[name].__file__).readlines()) for name in ours)
            print(filelock.lock_descriptor.call_count, lines)
            print(*(name.removeprefix("gpuselect.") for name in ours))
        """)
    ).split()
    assert {name.partition(".")[0] for name in modules} == CORE
    loaded = {name for name, module in features.MODULES.items() if module in modules}
    assert loaded == {"nvidia", "nvml", "cards"}
    assert int(lines) <= MOST_LINES
    # One is the folder's, and one the claim's.
    assert locks == "2"


def test_a_command_that_draws_no_table_does_not_import_rich(one_gpu):
    code = """
        import sys
        from gpuselect._cli import hosts
        from gpuselect._cli.main import main
        print(main(["jobs", "--json"]), main(["status", "--json"]), "rich" in sys.modules)
    """
    assert output(python(code)).split()[-3:] == ["0", "0", "False"]


def test_the_type_checker_sees_the_same_features_as_the_program():
    imports = nodes([ast.parse(Path(features.__file__).read_text())], ast.ImportFrom)
    declared = {
        name.asname or name.name: f"{each.module}.{name.name}".removeprefix("gpuselect.")
        for each in imports
        if each.module.startswith("gpuselect")
        for name in each.names
    }
    assert declared == features.MODULES


def test_only_what_is_slow_or_optional_is_imported_inside_a_function(source):
    functions = nodes(source, ast.FunctionDef, ast.AsyncFunctionDef)
    imports = nodes(functions, ast.Import, ast.ImportFrom)
    modules = {getattr(each, "module", each.names[0].name) for each in imports}
    assert modules == set(SLOW_OR_OPTIONAL.split())


def test_each_class_name_means_one_thing(source):
    counts = Counter(each.name.lstrip("_") for each in nodes(source, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_core_notices_the_ranks_of_every_launcher():
    assert all(RANK_VARIABLE.search(launcher.local_rank) for launcher in LAUNCHERS)
