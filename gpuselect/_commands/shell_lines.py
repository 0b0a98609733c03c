"""Finding the commands in a shell line. This only looks; the shell itself runs the line."""

import re
from typing import NamedTuple

from gpuselect._base.errors import UsageError

_BLANKS = re.compile(r"(?:[ \t]|\\\n|#[^\n]*)*")
_OPERATOR = re.compile(r";;&?|;&|&&|\|\||\|&|&(?!>)|[|;\n]")
_KEYWORD = re.compile(r"(?:[a-z]+|[{}!]|\[\[|\]\])(?![^\s;&|()<>`])")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*((?:'[^']*'|"[^"]*"|[^\s;&|()<>])+)""")
_PLAIN = re.compile(r"""[^\s;&|()<>'"`$\\]+""")
# Those of redirections, and a $ that begins no substitution.
_SIGN = re.compile(r"<<<|[<>]&|&>|>\||[<>$]")
_LITERAL = re.compile(r"""\\(.?)|'([^']*)'?|\$'((?:\\.|[^'\\])*)'?""", re.DOTALL)
_FUNCTION = re.compile(r"(?:function\s+[\w:.-]+(?:\s*\(\s*\))?|[\w:.-]+\s*\(\s*\))\s*")
# The keyword that ends each compound command.
_ENDS = {"{": "}", "if": "fi"} | dict.fromkeys(("for", "select", "while", "until"), "done")
# These stand before a command, and are no part of it.
_PREFIXES = ("!", "time", "then", "elif", "else", "do")


class ShellCommand(NamedTuple):
    # Without their quotes. A compound command, such as a loop, has none.
    words: list[str]
    # Where it begins in the line, and where the operator after it does.
    start: int
    end: int
    # Such as "|" or "&". Empty at the end of a list.
    operator: str
    # Whether it stands in parentheses, as in `$(ls | wc -l)`.
    is_nested: bool


def commands_in(line: str) -> list[ShellCommand]:
    """In the order in which they end."""
    scanner = _Scanner(line)
    try:
        scanner.read_list("")
    except RecursionError:
        raise UsageError("a line is nested too deeply", "put that job in a script") from None
    return scanner.found


class _Scanner:
    """It passes over what it cannot make sense of, since bash then reports that itself."""

    def __init__(self, line: str) -> None:
        self.found: list[ShellCommand] = []
        self._line = line
        self._at = 0
        # What ends each subshell that is open, and each here-document that has yet to begin.
        self._subshells: list[str] = []
        self._documents: list[str] = []

    def read_list(self, end: str) -> str:
        """Read commands up to `end`, or to the end of a case's branch. Returns which it was."""
        while self._skip_blanks():
            if end and self._take(end):
                return end
            if any(map(self._take, _PREFIXES)):
                continue
            start, words = self._at, self._read_command()
            stop, operator = self._at, self._read_operator()
            if stop > start:
                self.found.append(ShellCommand(words, start, stop, operator, bool(self._subshells)))
            elif not operator:
                self._at += 1
            if end == "esac" and operator in (";;", ";;&", ";&"):
                return operator
        return ""

    def _read_command(self) -> list[str]:
        self._match(_FUNCTION)
        keyword = _KEYWORD.match(self._line, self._at)
        name = keyword[0] if keyword else ""
        if self._line.startswith("((", self._at):
            self._pass_over("(", ")")
        elif self._take("("):
            self._read_subshell(")")
        elif name in ("for", "select"):
            self._read_words(until="do")
            self.read_list("done")
        elif name in _ENDS and self._take(name):
            self.read_list(_ENDS[name])
        elif name == "case":
            self._read_branches()
        elif name == "[[":
            self._read_words(until="]]")
        else:
            return self._read_words()
        # These are its redirections.
        self._read_words()
        return []

    def _read_branches(self) -> None:
        self._read_words(until="in")
        while self._skip_blanks(also="\n") and not self._take("esac"):
            self._take("(")
            self._read_words(until=")")
            if self.read_list("esac") == "esac":
                return

    def _read_subshell(self, end: str) -> None:
        self._subshells.append(end)
        self.read_list(end)
        self._subshells.pop()

    def _read_words(self, until: str = "") -> list[str]:
        """Those before the next operator. With `until`, operators count as ordinary characters."""
        words = []
        while self._skip_blanks() and not (until and self._take(until)):
            start, word = self._at, self._read_word()
            if self._at > start:
                words.append(word)
            elif until:
                self._at += 1
            else:
                break
        return words

    def _read_word(self) -> str:
        word, start = "", self._at
        while True:
            if plain := self._match(_PLAIN):
                word += plain[0]
            elif self._sees(" "):
                return word
            elif literal := self._match(_LITERAL):
                word += "".join(filter(None, literal.groups()))
            elif self._take('"'):
                word += self._read_quoted()
            elif self._take("<(") or self._take(">("):
                self._read_subshell(")")
                word += "()"
            elif expansion := self._read_expansion():
                word += expansion
            elif document := self._match(_HERE_DOCUMENT):
                self._documents.append(re.sub(r"""['"\\]""", "", document[1]))
            elif sign := self._match(_SIGN):
                word += sign[0]
            elif self._at > start and self._line[self._at - 1] in "=?*+@!" and self._sees("("):
                # An array, or a pattern such as @(a|b).
                word += self._pass_over("(", ")")
            else:
                return word

    def _read_quoted(self) -> str:
        parts = []
        while self._at < len(self._line) and not self._take('"'):
            if not (part := self._read_expansion()):
                part = self._line[self._at : self._at + 1 + self._sees("\\")]
                self._at += len(part)
            parts.append(part)
        return "".join(parts)

    def _read_expansion(self) -> str:
        """Empty if none begins here."""
        start = self._at
        if self._sees("$(("):
            self._pass_over("(", ")")
        elif self._sees("${"):
            self._pass_over("{", "}")
        elif self._take("$("):
            self._read_subshell(")")
        elif self._subshells[-1:] != ["`"] and self._take("`"):
            self._read_subshell("`")
        return self._line[start : self._at]

    def _read_operator(self) -> str:
        operator = self._match(_OPERATOR)
        while operator and operator[0] == "\n" and self._documents:
            last_line = re.compile(rf"^\t*{re.escape(self._documents.pop(0))}$", re.MULTILINE)
            end = last_line.search(self._line, self._at)
            self._at = end.end() if end else len(self._line)
        return operator[0] if operator else ""

    def _pass_over(self, opening: str, closing: str) -> str:
        """Go on to the end of the next pair of brackets."""
        start, depth = self._at, 0
        while self._at < len(self._line):
            character = self._line[self._at]
            self._at += 1 + (character == "\\")
            depth += (character == opening) - (character == closing)
            if character == closing and not depth:
                break
        return self._line[start : self._at]

    def _skip_blanks(self, also: str = "") -> bool:
        """Returns whether anything is left."""
        self._match(_BLANKS)
        while also and self._take(also):
            self._match(_BLANKS)
        return self._at < len(self._line)

    def _sees(self, text: str) -> bool:
        return self._line.startswith(text, self._at)

    def _take(self, text: str) -> bool:
        """A keyword counts only as a whole word."""
        is_there = self._sees(text)
        if is_there and _KEYWORD.fullmatch(text):
            keyword = _KEYWORD.match(self._line, self._at)
            is_there = keyword is not None and keyword[0] == text
        self._at += len(text) * is_there
        return is_there

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._line, self._at)
        self._at = match.end() if match else self._at
        return match
