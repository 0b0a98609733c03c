"""Show the GPUs, who holds them, who uses them without a claim, and who waits.

examples:
  gpuselect
  gpuselect status --json > machine.json
"""

import argparse
import json

from gpuselect._claims.overview import read_overview
from gpuselect._cli.status_json import status_document
from gpuselect._config import load_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, which --machine can read")


def main(options: argparse.Namespace) -> int:
    overview = read_overview(load_settings(), options.backend or "cuda")
    print(json.dumps(status_document(overview), indent=2))
    return 0
