"""Prints pip's constraints for the lowest version of each dependency that is declared."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = (each for name, each in project["optional-dependencies"].items() if name != "dev")
for requirements in (project["dependencies"], *extras):
    print(*(each.replace(">=", "==") for each in requirements), sep="\n")
