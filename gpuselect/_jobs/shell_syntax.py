"""Splitting a shell line into its commands. This only looks; the shell itself runs the line."""

import re
from typing import NamedTuple

_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_TOKEN = re.compile(
    rf"""\#[^\n]*|((?:{_QUOTED}|[<>]&|&>|>\||[^\s|;&()'"\\])+)|(\|[|&]?|[;&()\n])""", re.DOTALL
)
_PARTS_IN_QUOTES = re.compile(_QUOTED, re.DOTALL)
_KEYWORDS = ("{", "do", "then", "else", "if", "elif", "while", "until")


class Pipeline(NamedTuple):
    # The words of each command, without their quotes. There is one command if there is no pipe.
    commands: list[list[str]]
    # Whether it stands in parentheses, as in `$(ls | wc -l)`.
    is_nested: bool


def pipelines(script: str) -> list[Pipeline]:
    """In the order in which they end. What stands in parentheses is "()" in the outer command."""
    found: list[Pipeline] = []
    unfinished: list[list[list[str]]] = [[[]]]
    for word, operator in [*_TOKEN.findall(script), ("", ";")]:
        commands = unfinished[-1]
        if word:
            if commands[-1] or word not in _KEYWORDS:
                commands[-1].append(_PARTS_IN_QUOTES.sub(_unquoted, word))
        elif operator in ("|", "|&"):
            commands.append([])
        elif operator == "(":
            unfinished.append([[]])
        elif operator:
            if any(commands):
                found.append(Pipeline(commands, len(unfinished) > 1))
            unfinished[-1] = [[]]
            if operator == ")" and len(unfinished) > 1:
                unfinished.pop()
                outer = unfinished[-1][-1]
                outer.append((outer.pop() if outer and outer[-1].endswith("$") else "") + "()")
    return found


def is_assignment(word: str) -> bool:
    return bool(re.match(r"[A-Za-z_]\w*\+?=", word))


def _unquoted(part: re.Match[str]) -> str:
    return part[0][1:] if part[0].startswith("\\") else part[0][1:-1]
