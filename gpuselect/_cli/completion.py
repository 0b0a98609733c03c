"""Print the script that completes commands and flags in a shell.

examples:
  eval "$(gpuselect completion bash)"
  gpuselect completion zsh > ~/.zfunc/_gpuselect
  gpuselect completion fish > ~/.config/fish/completions/gpuselect.fish
"""

import argparse

from gpuselect._cli.commands import top_parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell")


def main(options: argparse.Namespace) -> int:
    import shtab

    print(shtab.complete(top_parser(), options.shell))
    return 0
