import json
import os
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuselect._ranks.mpirun import Collector
from tests.ranks.launches import brief_rank, open_mpi
from tests.support import output

ADDRESS = "/nowhere/gpuselect-ranks-x/reports"
NEWS = b'@gpuselect-ranks-x@{"rank": 1}@\n'


@given(st.lists(st.integers(0, 100)))
def test_news_is_taken_out_wherever_the_stream_is_cut(cuts):
    stream = b"a@b\n50%\r" + NEWS + NEWS + b"\xff done @"
    edges = sorted({0, len(stream), *(cut for cut in cuts if cut < len(stream))})
    chunks = [stream[start:end] for start, end in pairwise(edges)]
    collector = Collector(ADDRESS)
    texts, news = zip(*map(collector.feed, [*chunks, b""]), strict=True)
    assert b"".join(texts) == b"a@b\n50%\r\xff done @"
    assert [each for batch in news for each in batch] == [{"rank": 1}] * 2


@pytest.mark.parametrize("tag", [b"[1] ", b"[1,1]<stderr>: ", b"[12:00][1,1]<stderr>:"])
def test_news_takes_mpiruns_tag_with_it(tag):
    assert Collector(ADDRESS).feed(tag + NEWS + tag + b"text\n")[0] == tag + b"text\n"


def test_also_a_tag_that_comes_by_itself():
    texts = [text for text, _ in map(Collector(ADDRESS).feed, [b"[1] ", NEWS, b"[1] ", b"a\n"])]
    assert b"".join(texts) == b"[1] a\n"


@pytest.mark.parametrize("plant", [os.symlink, os.link])
def test_on_another_host_a_file_at_the_address_is_left_alone(one_gpu, tmp_path, plant):
    precious = tmp_path / "precious"
    precious.write_text("results")
    plant(precious, tmp_path / "reports")
    result = brief_rank(open_mpi(0, 1), f"--report-to={tmp_path}/reports")
    assert (output(result), precious.read_text()) == ("0", "results")
    assert json.loads(result.stderr.split("@")[2])["gpus"] == ["GPU-1"]
