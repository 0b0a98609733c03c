"""Taking the ranks' reports out of the streams that carry them to the wrapper."""

import contextlib
import json
import os
import re

from gpuselect._ranks.rank_row import RankRow

# What mpirun may put before each line: `[1] ` or `[job,1]<stderr>: `.
_TAG = rb"(?:(?m:^)(?:\[[^]\n]{1,200}\])+(?:<stderr>:)? ?)?"
_LONE_TAG = re.compile(rb"(?m)^\[[0-9,]+\](<stderr>:)? ?\Z")


class Collector:
    """Separates the lines that a `Reporter` wrote from the job's own text."""

    def __init__(self, address: str) -> None:
        self._opening = f"@{os.path.basename(os.path.dirname(address))}@".encode()
        self._pattern = re.compile(_TAG + re.escape(self._opening) + rb"([^@\n]*)(@\r?\n|@?\r?\Z)")
        self._pending = b""

    def feed(self, chunk: bytes) -> tuple[bytes, list[RankRow]]:
        """The job's text and the news in this chunk. An empty chunk ends the stream."""
        text, news = self._pending + chunk, []
        self._pending = b""

        def take(match: re.Match[bytes]) -> bytes:
            if match[2].endswith(b"\n"):
                with contextlib.suppress(ValueError):
                    news.append(json.loads(match[1]))
            else:
                self._pending = match[0]
            return b""

        text = self._pattern.sub(take, text)
        start = text.rfind(b"@", -len(self._opening))
        if chunk and not self._pending and start >= 0 and self._opening.startswith(text[start:]):
            text, self._pending = text[:start], text[start:]
        # MPICH writes a line's tag separately. Hold it back until the rest of the line shows
        # whether it belongs to a report or to the job's text.
        if chunk and (tag := _LONE_TAG.search(text)):
            text, self._pending = text[: tag.start()], tag[0] + self._pending
        return text, news
