import pytest

from gpuselect import UsageError
from gpuselect._sweeps.lines import MOST_JOBS, parse_list, read_list

COMMANDS = ["python train.py --lr 0.1 --tag '#1 é'", "echo a\\\\"]
CLEAN = "\n".join(COMMANDS).encode() + b"\n"
AS_SAVED = {
    "clean": CLEAN,
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN,
    "two lists joined": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\n\xef\xbb\xbf", 1),
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace(b"\n", b"\r"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": b"\n \t\n" + CLEAN.replace(b"\n", b"\n\n"),
    "comments": b"\xef\xbb\xbf#!/bin/bash\n  # a comment \\\n" + CLEAN,
    "indented": b"  " + CLEAN.replace(b"\n", b" \t\n\t"),
    "continued": CLEAN.replace(b" --lr", b" \\\r\n--lr").replace(b" --tag", b" \\ \n--tag"),
}


@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_a_list_as_people_save_it(content):
    assert parse_list(content, "list") == COMMANDS


REFUSED = {
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "no command": b"# nothing\n\n",
    "ends in a backslash": CLEAN + b"python train.py \\\n",
    "line 3 of list is over": CLEAN + b"x" * 200_000,
    "more than 100,000": b"x\n" * (MOST_JOBS + 1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_list_is_refused_with_the_cause(cause):
    with pytest.raises(UsageError, match=cause):
        parse_list(REFUSED[cause], "list")


@pytest.mark.parametrize(
    ("path", "cause"), [("/dev/zero", "32 MiB"), ("missing", "No such file"), (".", "directory")]
)
def test_a_file_that_is_no_list(path, cause):
    with pytest.raises(UsageError, match=cause):
        read_list(path)
